// The fragment layout: which lane of a warp holds which element of a 16x16 tile.
//
// It is the layout of the MMA instruction's accumulator, so the result of one MMA, once rounded to
// 16 bits, is an operand of the next. Without matrix cores, a row belongs to four neighbouring
// lanes, which AMD's GPUs shuffle among for free.
#pragma once

#include "kernels/portable/lanes.h"
#include "kernels/portable/vector.h"

namespace opkiln::tile {

constexpr uint32_t kSize = 16;

// A lane holds the same kColumns columns of each of kRows rows. Those columns come in runs of kRun
// contiguous elements.
constexpr uint32_t kRows =
    kWaveSize == 64 || OPKILN_HAS_WMMA_GFX11 || OPKILN_HAS_WMMA_GFX12 ? 1 : 2;
constexpr uint32_t kColumns = kSize * kSize / kWaveSize / kRows;
constexpr uint32_t kRun = kColumns / kRows;

// kLanesPerRow lanes share each row. Their indices in the warp are kLaneStride apart.
constexpr uint32_t kLanesPerRow = kSize / kColumns;
constexpr uint32_t kLaneStride = OPKILN_HAS_MMA || !OPKILN_HAS_MATRIX_CORES ? 1
                                 : OPKILN_HAS_MMA_VOLTA                     ? 2
                                                                            : kSize;

// This lane's position among the lanes that share its rows.
OPKILN_DEVICE uint32_t lane_in_row() { return lane_index() / kLaneStride % kLanesPerRow; }

// The tile row of this lane's r-th row. It comes from the bits of the lane's index that
// lane_in_row() does not use.
OPKILN_DEVICE uint32_t row(uint32_t r) {
  const uint32_t low = lane_index() % kLaneStride;
  const uint32_t high = lane_index() / (kLaneStride * kLanesPerRow);
  // gfx11's WMMA gives alternate results to the two halves of a warp. With the rows in this order,
  // each half gets contiguous ones.
  if (OPKILN_HAS_WMMA_GFX11) return low % 2 * 8 + low / 2;
  return r * kSize / kRows + high * kLaneStride + low;
}

// The tile column of this lane's c-th column.
OPKILN_DEVICE uint32_t column(uint32_t c) {
  return (c / kRun * kLanesPerRow + lane_in_row()) * kRun + c % kRun;
}

// row(r) - row(0) and column(c) - column(0), which the compiler does not always see are constants.
OPKILN_DEVICE uint32_t row_offset(uint32_t r) { return r * kSize / kRows; }
OPKILN_DEVICE uint32_t column_offset(uint32_t c) {
  return c / kRun * kLanesPerRow * kRun + c % kRun;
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

// The mask with which shuffle_xor reads from the lane that holds row y, and whose lane_in_row() is
// `position`. It is not valid on gfx11, where row() permutes the rows.
OPKILN_DEVICE uint32_t xor_mask_to(uint32_t y, uint32_t position) {
  y %= kSize / kRows;
  return lane_index() ^
         ((y / kLaneStride * kLanesPerRow + position) * kLaneStride + y % kLaneStride);
}

}  // namespace detail
}  // namespace opkiln::tile

namespace opkiln {

// An MMA fragment: this lane's part of a 16x16 matrix that a warp holds. Element [r][c] is at
// tile::row(r) and tile::column(c).
template <typename T>
using Tile = Vector<Vector<T, tile::kColumns>, tile::kRows>;

}  // namespace opkiln
