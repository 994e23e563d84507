// The band of the scores that causal masks and sliding windows leave, and a step along it.
#pragma once

#include "kernels/attention/place.h"

namespace opkiln::attention {

struct Interval {
  uint32_t first, count;

  OPKILN_DEVICE static Interval between(int32_t first, int32_t end, bool exists) {
    return {static_cast<uint32_t>(first),
            exists && end > first ? static_cast<uint32_t>(end - first) : 0};
  }
  OPKILN_DEVICE bool has(uint32_t x) const { return x - first < count; }
};

// A row sees the columns from `lowest` to `highest` after its own index.
struct Band {
  int32_t lowest, highest, rows, columns;

  OPKILN_DEVICE int32_t first(int32_t y) const { return larger(y + lowest, 0); }
  OPKILN_DEVICE int32_t end(int32_t y) const { return smaller(y + highest + 1, columns); }

  // Whether row y sees column left + offset. A constant offset is compared as an immediate.
  OPKILN_DEVICE bool has(int32_t y, int32_t left, int32_t offset) const {
    const int32_t from = first(y) - left, to = (y < rows ? end(y) : 0) - left;
    return (offset >= from) & (offset < to);
  }

  // Where `width` columns may begin, for the rows from `top` to `bottom` to see any of them, or
  // all.
  OPKILN_DEVICE Interval with_any(int32_t top, int32_t bottom, int32_t width) const {
    return Interval::between(top + lowest - width + 1, end(bottom), top < rows);
  }
  OPKILN_DEVICE Interval with_all(int32_t top, int32_t bottom, int32_t width) const {
    return Interval::between(bottom + lowest, end(top) - width + 1, bottom < rows);
  }
};

// The position of the first query among the keys.
OPKILN_DEVICE int32_t diagonal_of(const Attention& job, const Place& place) {
  return job.is_top_left ? 0 : place.keys.count - place.queries.count;
}

template <typename V>
OPKILN_DEVICE Band band_of(const Attention& job, const Place& place) {
  const int32_t lowest = diagonal_of(job, place) - job.left,
                highest = diagonal_of(job, place) + job.right;
  const int32_t queries = place.queries.count, keys = place.keys.count;
  return V::kIsByKey ? Band{-highest, -lowest, keys, queries}
                     : Band{lowest, highest, queries, keys};
}

// A block-sparse layout is indexed, and a pair bias is padded, in stretches of this many columns.
constexpr uint32_t kStretch = 64, kStretchTiles = kStretch / tile::kSize;

// Some columns of the scores, from `left` on. `tiles` has a bit for each tile there that the layout
// keeps, and kStretchTiles bits for each strip of rows.
struct Step {
  uint32_t left, tiles;

  OPKILN_DEVICE Step from(uint32_t column) const {
    return {left + column, tiles >> column / tile::kSize};
  }
};

}  // namespace opkiln::attention
