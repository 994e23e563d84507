// A block's place in the problem: its sequence and head, and its panel of the scores' rows.
#pragma once

#include "kernels/attention/arguments.h"
#include "kernels/attention/tiling.h"
#include "kernels/portable/integers.h"
#include "kernels/portable/uniform.h"

namespace opkiln::attention {

// It is exact for any n under 2^31.
OPKILN_DEVICE uint32_t divide(uint32_t n, const Divisor& divisor) {
  const uint32_t low = divisor.multiplier, high = divisor.multiplier >> 32;
  return ((uint64_t{n} * low >> 32) + uint64_t{n} * high) >> 30;
}

// Returns index % size, and leaves index / size.
OPKILN_DEVICE uint32_t split_off(uint32_t& index, const Divisor& size) {
  const uint32_t whole = index;
  index = divide(whole, size);
  return whole - index * size.value;
}

// The same without a reciprocal. The whole warp must have the same two numbers.
OPKILN_DEVICE uint32_t split_off(uint32_t& index, uint32_t size) {
  const uint32_t quotient = uniform(index / size), remainder = index - quotient * size;
  index = quotient;
  return remainder;
}

// Keeps one of the caller's int32 indices between 0 and `most`.
OPKILN_DEVICE uint32_t clamp_index(int32_t index, uint32_t most) {
  return smaller<uint32_t>(larger(index, 0), most);
}
OPKILN_DEVICE uint32_t load_index(const uint32_t* address, uint32_t most) {
  return clamp_index(load_uniform(address), most);
}

// The rows that a sequence has of a tensor.
struct Span {
  uint32_t first, count;
};

OPKILN_DEVICE Span between(uint32_t first, uint32_t end) {
  return {first, larger(first, end) - first};
}

// Packed sequences cut a tensor's rows into segments. The first and the last segment are the rows
// before and after all the sequences. They attend to nothing, so their results are zeros.
struct Segments {
  const uint32_t* offsets;
  uint32_t sequences, rows;

  OPKILN_DEVICE uint32_t start(uint32_t i) const {
    return i == 0 ? 0 : i > sequences + 1 ? rows : load_index(offsets + i - 1, rows);
  }
  OPKILN_DEVICE Span span(uint32_t i) const { return between(start(i), start(i + 1)); }

  // The host does not know the lengths. Numbered so, the segments' panels never overlap, and at
  // most one in each segment goes unused. Each of the tensor's rows is `repeats` rows of the
  // scores.
  OPKILN_DEVICE uint32_t first_panel(uint32_t i, uint32_t panel_rows, uint32_t repeats = 1) const {
    return start(i) * repeats / panel_rows + i;
  }

  OPKILN_DEVICE uint32_t with_panel(uint32_t panel, uint32_t panel_rows, uint32_t repeats) const {
    uint32_t low = 0, high = sequences + 2;
    while (high - low > 1) {
      const uint32_t middle = (low + high) / 2;
      const bool is_later = first_panel(middle, panel_rows, repeats) > panel;
      low = is_later ? low : middle;
      high = is_later ? middle : high;
    }
    return low;
  }
};

struct Place {
  uint32_t batch, sequence;
  uint32_t head, key_head;  // A block that takes a whole group of query heads has the first.
  Span queries, keys;
  uint32_t segment;
  uint32_t is_sequence;  // If not, these are rows before or after all the packed sequences.
  uint32_t panel;
  uint32_t part;  // Which of the blocks that share the panel this is.

  template <typename Strides>
  OPKILN_DEVICE uint64_t offset_in(const Strides& tensor) const {
    return batch * tensor.batch_stride + sequence * tensor.sequence_stride +
           head * tensor.head_stride;
  }

  // The head's index in a contiguous tensor of [batches, sequences, heads, ...].
  OPKILN_DEVICE uint64_t head_index(const Attention& job) const {
    return job.query_offsets ? head
                             : (uint64_t{batch} * job.sequences + sequence) * job.heads + head;
  }

  OPKILN_DEVICE float* rows_of(float* tensor, const Attention& job) const {
    return tensor + head_index(job) * job.queries + queries.first;
  }
  OPKILN_DEVICE float* peaks(const Attention& job) const {
    return job.statistics + head_index(job) * 2 * job.padded_queries + queries.first;
  }
};

OPKILN_DEVICE Place whole(const Attention& job) {
  Place place = {};
  place.is_sequence = true;
  place.queries.count = job.queries;
  place.keys.count = job.keys;
  return place;
}

// With a KV cache, the heads of a group share a block, so that their keys are read only once. Row y
// of the scores is then query y / group of head y % group.
template <typename V>
OPKILN_DEVICE uint32_t rows_per_query(const Attention& job) {
  return V::kIsCached ? job.group : 1;
}

template <typename V>
OPKILN_DEVICE uint32_t query_of(const Attention& job, uint32_t y) {
  return V::kIsCached ? divide(y, job.grid.group) : y;
}

template <typename V>
OPKILN_DEVICE Place place_of_row(const Attention& job, Place place, uint32_t y) {
  if (V::kIsCached) place.head += split_off(y, job.grid.group);
  return place;
}

template <typename V>
OPKILN_DEVICE bool has_rows(const Attention& job, const Place& place) {
  const uint32_t rows =
      V::kIsByKey ? place.keys.count : place.queries.count * rows_per_query<V>(job);
  return place.panel * V::kPanel < rows;
}

// The warp's first row, within its panel. In decoding, only one warp has rows. It is a different
// one in each block, as the same one would always be on the same SIMD. Paired warps go round twice.
template <typename V>
OPKILN_DEVICE uint32_t top_in_panel() {
  const uint32_t warp = uniform_wave_index() + (V::kIsCached ? block_index() : 0);
  return warp % (V::kPanel / V::kRowsInWarp) * V::kRowsInWarp;
}

template <typename V>
OPKILN_DEVICE uint32_t top_of(const Place& place) {
  return place.panel * V::kPanel + top_in_panel<V>();
}

OPKILN_DEVICE Span cached_keys(const Attention& job, uint32_t sequence) {
  const Cache& cache = job.cache;
  const uint32_t first =
      cache.left_padding ? load_index(cache.left_padding + sequence, job.keys) : 0;
  if (job.key_offsets) {
    const uint32_t* ends = job.key_offsets + sequence;
    return {0, smaller(between(load_index(ends, ~0u), load_index(ends + 1, ~0u)).count, job.keys)};
  }
  if (!cache.lengths) return between(first, job.keys);
  return between(
      first, smaller(load_index(cache.lengths + sequence, job.keys) + cache.appended, job.keys));
}

// Blocks start in the order of their indices. Under a causal mask, the last queries and the first
// keys have the most work, so they go first, and short blocks fill the tail. That order runs over a
// few heads at a time, whose streamed operands stay in the L2 cache.
template <typename V>
OPKILN_DEVICE Place find_place(const Attention& job, uint32_t index = block_index()) {
  const Grid& grid = job.grid;
  Place place = whole(job);
  if (V::kIsCached || V::kParts > 1) place.part = split_off(index, grid.parts);
  place.panel = split_off(index, grid.blocks_in_round);
  index = index * grid.heads_in_round.value + split_off(place.panel, grid.heads_in_round);
  if (index >= grid.heads) return {};
  const bool is_late = place.panel >= grid.panels;
  if (is_late) place.panel -= grid.panels;
  if (!V::kIsByKey) place.panel = grid.panels - 1 - place.panel;
  const uint32_t head = split_off(index, grid.heads_in_sequence);
  constexpr bool kTakesGroup = V::kIsByKey || V::kIsCached;
  place.head = kTakesGroup ? head * job.group : head;
  place.key_head = kTakesGroup ? head : divide(head, grid.group);
  place.sequence = split_off(index, grid.sequences);
  place.batch = index;

  if (job.query_offsets) {
    const Segments queries = {job.query_offsets, job.sequences, job.queries};
    const Segments keys = {job.key_offsets, job.sequences, job.keys};
    const Segments& rows = V::kIsByKey ? keys : queries;
    place.segment = rows.with_panel(place.panel, V::kPanel, rows_per_query<V>(job));
    place.panel -= rows.first_panel(place.segment, V::kPanel, rows_per_query<V>(job));
    place.is_sequence = place.segment - 1 < job.sequences;
    place.sequence = place.is_sequence ? place.segment - 1 : 0;
    place.queries = queries.span(place.segment);
    if (!V::kIsCached) place.keys = keys.span(place.segment);
    const uint32_t top = place.panel * V::kPanel;
    const uint32_t seen = V::kIsByKey ? place.keys.count - top : top + V::kPanel;
    if (is_late != (seen <= grid.short_rows)) return {};
  }
  if (V::kIsCached) place.keys = cached_keys(job, place.sequence);
  if (!place.is_sequence) (V::kIsByKey ? place.queries : place.keys).count = 0;
  place.queries = uniform(place.queries);
  place.keys = uniform(place.keys);
  place.panel = uniform(place.panel);
  place.sequence = uniform(place.sequence);
  return place;
}

}  // namespace opkiln::attention
