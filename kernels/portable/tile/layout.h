// Which lane holds which element of a tile.
//
// It is the layout in which the matrix cores leave their sums, so that the result of one product is
// the input of the next once it is rounded. Where there are none, it is that of their successors.
#pragma once

#include "kernels/portable/lanes.h"
#include "kernels/portable/vector.h"

namespace opkiln::tile {

constexpr uint32_t kSize = 16;

// A lane holds the same kColumns columns of kRows rows. They come in runs of kRun neighbours.
constexpr uint32_t kRows = OPKILN_HAS_MMA || OPKILN_HAS_MMA_VOLTA ? 2 : 1;
constexpr uint32_t kColumns = kSize * kSize / kWaveSize / kRows;
constexpr uint32_t kRun = kColumns / kRows;

// The lanes that share a row are its mates. Their indices are kLaneStride apart.
constexpr uint32_t kLanesPerRow = kSize / kColumns;
constexpr uint32_t kLaneStride = OPKILN_HAS_MMA ? 1 : OPKILN_HAS_MMA_VOLTA ? 2 : kSize;

OPKILN_DEVICE uint32_t lane_in_row() { return lane_index() / kLaneStride % kLanesPerRow; }

// Of this lane's r-th row. The bits of the lane's index that are not its mate's number give it.
OPKILN_DEVICE uint32_t row(uint32_t r) {
  const uint32_t low = lane_index() % kLaneStride,
                 high = lane_index() / (kLaneStride * kLanesPerRow);
  // gfx11 deals the sums to the two halves of a wave in turn. With the rows in this order, each
  // half gets neighbours.
  if (OPKILN_HAS_WMMA_GFX11) return low % 2 * 8 + low / 2;
  return r * kSize / kRows + high * kLaneStride + low;
}

// Of this lane's c-th column.
OPKILN_DEVICE uint32_t column(uint32_t c) {
  return (c / kRun * kLanesPerRow + lane_in_row()) * kRun + c % kRun;
}

// Calls `function(r, c)` for each of the lane's elements.
template <typename Function>
OPKILN_DEVICE void for_each(Function function) {
#pragma unroll
  for (uint32_t i = 0; i < kRows * kColumns; ++i) function(i / kColumns, i % kColumns);
}

namespace detail {

template <typename T>
using Runs = Vector<Vector<T, kRun>, kRows * kColumns / kRun>;

// What to give shuffle_xor, to reach the given mate of row y. It is not for gfx11.
OPKILN_DEVICE uint32_t xor_mask_to(uint32_t y, uint32_t position) {
  y %= kSize / kRows;
  return lane_index() ^
         ((y / kLaneStride * kLanesPerRow + position) * kLaneStride + y % kLaneStride);
}

}  // namespace detail
}  // namespace opkiln::tile

namespace opkiln {

// This lane's part of a 16x16 matrix that a wave holds. [r][c] is at row(r) and column(c).
template <typename T>
using Tile = Vector<Vector<T, tile::kColumns>, tile::kRows>;

}  // namespace opkiln
