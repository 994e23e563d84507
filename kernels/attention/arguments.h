#pragma once

#include <stdint.h>

namespace opkiln::attention {

// A block takes a panel of this many queries or keys. "Padded" means to whole panels.
constexpr uint32_t kPanel = 64;

// [batches, sequences, rows, heads, head_size], with the last dense. Strides count elements, and
// are multiples of 8.
struct Heads {
  void* address;
  uint64_t batch_stride, sequence_stride, row_stride, head_stride;
};

// For each batch and head, what one of the kernels in arrange.h wrote. It may be null.
struct Arranged {
  const void* address;
  uint64_t batch_stride, head_stride;
};

// The rows of the scores are keys in `key_grads`, and queries elsewhere. `pair_bias` and `visits`
// are arranged accordingly. What has no strides is contiguous.
struct Attention {
  uint32_t sequences, heads, queries, keys, head_size;
  float scale;
  Heads query, key, value, output_grad;
  const float* mask_bias;  // [batches * sequences, padded keys]
  uint64_t mask_stride;
  Arranged pair_bias, visits;
  void *output, *query_grad, *key_grad, *value_grad;
  // [batches, sequences, heads, 2, padded queries]: the largest score in units of ln 2, and what
  // normalizes the weights. As one logarithm, a mask of -1e9 would swallow the second.
  float* statistics;
  float* deltas;     // [batches, sequences, heads, padded queries]: output . output_grad.
  float* mask_grad;  // [batches, sequences, heads, keys], or null.
  float* pair_grad;  // [batches, chunks, heads, queries, keys]: a sum over some of the sequences.
  uint32_t chunks;
};

enum Dtype : uint32_t { kFloat32, kFloat16, kBFloat16 };

// Arranges a bias of [outer, inner, rows, columns], with any strides.
struct ArrangeBias {
  const void* source;
  uint64_t outer_stride, inner_stride, row_stride, column_stride;
  uint32_t inner, rows, columns;
  uint32_t source_dtype, dtype;
  void* arranged;
};

// Lists the panels to visit, from a layout of bytes [heads, row blocks, column blocks].
struct ListVisits {
  const uint8_t* layout;
  uint64_t head_stride, row_stride, column_stride;
  uint32_t rows, columns, block_size;
  uint32_t* visits;
};

}  // namespace opkiln::attention
