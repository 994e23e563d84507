// The arguments of the kernels in attention.cu.
#pragma once

#include <stdint.h>

#include "kernels/dropout/randomness.h"

namespace opkiln::attention {

// A block takes a panel of this many queries or keys. "Padded" means rounded up to whole panels.
constexpr uint32_t kPanel = 64;

// A tensor of [batches, sequences, rows, heads, head_size], whose last axis is contiguous. Strides
// count elements, and are multiples of 8.
struct Heads {
  void* address;
  uint64_t batch_stride, sequence_stride, row_stride, head_stride;
};

// What arrange.h wrote for each batch and head. The address may be null.
struct Arranged {
  const void* address;
  uint64_t batch_stride, head_stride;
};

// The arguments of all four passes. The rows of the scores are keys in `key_grads`, and queries in
// the other passes, so `pair_bias` and `visits` are arranged to suit the pass. Tensors that have no
// strides here are contiguous.
struct Attention {
  uint32_t batches, sequences, heads, queries, keys, head_size;
  float scale;
  Heads query, key, value, output_grad, query_grad, key_grad, value_grad;
  const float* mask_bias;  // [batches * sequences, padded keys], or null.
  Arranged pair_bias, visits;
  Randomness dropout;
  void* output;
  // [batches, sequences, heads, 2, padded queries]: each row's largest score times log2(e), and
  // 1 / its sum of exponentials. The two are stored in place of logsumexp because, with a mask of
  // -1e9, log(sum) would be lost to rounding. It is null if no backward pass will follow.
  float* statistics;
  float* deltas;     // [batches, sequences, heads, padded queries]: output . output_grad.
  float* mask_grad;  // [heads, batches, sequences, keys], or null.
  float* pair_grad;  // [chunks, batches, heads, queries, keys]: a sum over some of the sequences.
  uint32_t chunks;   // The sequences are dealt out to this many partial sums of `pair_grad`.
};

enum Dtype : uint32_t { kFloat32, kFloat16, kBFloat16 };

// A bias of [outer, inner, rows, columns], of any strides, for arrange.h to repack.
struct ArrangeBias {
  uint32_t blocks;
  const void* source;
  uint64_t outer_stride, inner_stride, row_stride, column_stride;
  uint32_t inner, rows, columns;
  uint32_t source_dtype, dtype;
  void* arranged;
};

// A block-sparse layout of bytes, [heads, row blocks, column blocks], for arrange.h to index.
struct ListVisits {
  uint32_t blocks;
  const uint8_t* layout;
  uint64_t head_stride, row_stride, column_stride;
  uint32_t rows, columns, block_size;
  uint32_t* arranged;
};

// The arguments of `arrange`. Each job takes the next `blocks` blocks, which may be none.
struct Arrange {
  ArrangeBias mask, pairs, pairs_by_key;
  ListVisits visits, visits_by_key;
};

// `count` partial sums of a bias's gradient, each of `size` contiguous elements.
struct PartialSums {
  uint32_t blocks;
  const float* parts;
  uint64_t size;
  uint32_t count, dtype;
  void* total;
};

// The arguments of `add_up`, whose jobs share the blocks as those of `arrange` do.
struct AddUp {
  PartialSums mask, pair;
};

}  // namespace opkiln::attention
