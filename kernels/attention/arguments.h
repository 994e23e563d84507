// The arguments of the kernels in attention.cu. Strides count elements, and any pointer to an
// optional input or result may be null.
#pragma once

#include <stdint.h>

#include "kernels/dropout/randomness.h"

namespace opkiln::attention {

enum Dtype : uint32_t { kFloat32, kFloat16, kBFloat16, kBool };

// A tensor of [batches, sequences, rows, heads, size], whose last axis is contiguous. The size and
// the strides are multiples of 8, and a row's stride is under 2^31. In a KV cache, the sequences
// are its entries or pages.
struct Heads {
  void* address;
  uint64_t batch_stride, sequence_stride, head_stride;
  uint32_t row_stride, size;
};

// A tensor of [batches, sequences, heads, any length], which is read as it is.
struct Numbers {
  const void* address;
  uint64_t batch_stride, sequence_stride, head_stride;
  uint32_t stride, dtype;
};

// A bias of every query and key, as arrange.h wrote it: tiles in fragment order. The strides are
// zero along whatever is broadcast.
struct PairBias {
  const void* address;
  uint64_t batch_stride, sequence_stride, head_stride, tile_row_stride;
  uint32_t tile_stride, is_float32;
};

// The lists that arrange.h made of a block-sparse layout.
struct Visits {
  const uint32_t* address;
  uint64_t head_stride;
};

// No GPU divides integers in one instruction, so the host supplies a reciprocal.
struct Divisor {
  uint64_t multiplier;  // 2^62 / value, rounded up.
  uint32_t value;
};

// A block-sparse layout of bytes, [heads, blocks of rows, blocks of columns].
struct Layout {
  const uint8_t* address;
  uint64_t head_stride, row_stride, column_stride;
  Divisor block_size;
};

// How a block's index is taken apart, from its lowest digit on. A round has all the panels of a few
// heads, whose blocks are interleaved. The last round may have heads to spare.
struct Grid {
  Divisor parts, blocks_in_round, heads_in_round, heads_in_sequence, sequences;
  Divisor group;
  uint32_t panels, heads;
  // Unless this is zero, a round goes through its packed panels twice: first for those that may see
  // more rows than this, and then for the others.
  uint32_t short_rows;
};

// Where each sequence's keys are in a KV cache. The kernels clamp every index that they read here.
struct Cache {
  const uint32_t* lengths;       // Where each sequence ends, but for the `appended` keys.
  const uint32_t* left_padding;  // Where it begins.
  const uint32_t* entries;       // Its entry, or with pages, its row of the block table.
  uint32_t entries_stride, entry_count, appended;
  Divisor page;  // The keys in a page. It is zero if there are no pages.
};

// Each of several blocks that split a sequence's keys writes its part of the results here. A row is
// a query of a head, counted as in `lse`.
struct Splits {
  uint32_t count;
  float* outputs;     // [rows, splits, size], not yet normalized.
  float* statistics;  // [rows, splits, 2]: the peak and the sum.
};

// Where `pair_grads` writes: [chunks, batches, sequences, heads, queries, keys]. It sums over the
// sequences or the heads if it has only one of them, and deals those sequences out to the chunks.
struct PairSums {
  float* address;
  uint32_t chunks, sequences, heads;
  Layout layout;
};

// The arguments of every pass. The rows of the scores are keys in `key_grads` and `fused_grads`,
// and queries elsewhere, so `pair_bias` and `visits` are arranged to suit the pass.
struct Attention {
  uint32_t batches, sequences, heads, queries, keys;
  uint32_t group;  // The query heads that share a key head.
  Grid grid;
  // With packed sequences, each one's first row, and then the last one's end. `queries` and `keys`
  // count the rows of them all, and the tensors have no strides for sequences.
  const uint32_t *query_offsets, *key_offsets;
  // Query i is at position i + keys - queries, or at i if `is_top_left`. It sees the keys from
  // `left` before that to `right` after. Neither is over 2^29, nor is any length over 2^28.
  uint32_t left, right, is_top_left;
  float scale, softcap;
  float lowest_bias;  // A key's bias is raised to this.
  Heads query, key, value, output;
  Numbers key_bias, slopes, sinks;
  PairBias pair_bias;
  Visits visits;
  Randomness dropout;
  float* lse;  // [batches, sequences, heads, queries]
  // [batches, sequences, heads, 2, padded_queries]. Each row has a peak, which is near its largest
  // score times log2(e), and 1 / its sum of exponentials. They stand in for the log-sum-exp
  // because, with a mask of -1e9, log(sum) would be lost to rounding.
  float* statistics;
  uint32_t padded_queries;

  Cache cache;
  Splits splits;

  Heads output_grad, query_grad, key_grad, value_grad;
  float* deltas;         // Shaped as `lse` is: output . output_grad.
  float* key_bias_grad;  // [heads, batches, sequences, keys]
  // A bias is added after the soft cap, so a pass that is after its gradient stops short of that.
  uint32_t stops_at_cap;
  uint32_t query_panels;  // The panels that `query_sums` has for each head.
  float* query_sums;      // Where `fused_grads` adds up the queries' gradient, in fragment order.
  PairSums pair_sums;
};

// A bias of [batches, sequences, heads, rows, columns], of any strides, for arrange.h to repack.
struct ArrangeBias {
  uint32_t blocks;
  const void* source;
  uint64_t batch_stride, sequence_stride, head_stride, row_stride, column_stride;
  uint32_t sequences, heads, rows, columns;
  uint32_t source_dtype, dtype;
  float lowest;  // Every element is raised to this.
  void* arranged;
};

// A layout for arrange.h to index, for a pass whose panels have `panel` rows.
struct ListVisits {
  uint32_t blocks;
  Layout layout;
  uint32_t heads, rows, columns, panel;
  uint32_t* arranged;
};

// The arguments of `arrange`. Each job takes the next `blocks` blocks, which may be none.
struct Arrange {
  ArrangeBias pairs, pairs_by_key;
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

// The arguments of `combine`. It is as slow as its cache misses, so they fill few lines.
struct Combine {
  Splits splits;
  Divisor chunks, queries, heads;  // A row has so many chunks of 8 columns.
  uint32_t rows, padded_queries;
  Heads output;
  float *lse, *statistics;
};

// The arguments of `append`, which rotates new tokens and writes their keys and values to a cache.
struct Append {
  uint32_t sequences, queries, heads, key_heads, capacity;
  Heads query, rotated_query, key, value, key_cache, value_cache;
  Cache cache;
  const void *cosines, *sines;  // [positions, pairs], contiguous.
  uint32_t positions, pairs, angle_dtype, is_interleaved;
  uint32_t queries_advance;  // If not, every query is rotated as the first is.
};

}  // namespace opkiln::attention
