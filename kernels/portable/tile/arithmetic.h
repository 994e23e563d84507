// The MMA of a GEMM's main loop, where the GPU has no matrix instruction for the dtype.
//
// A lane computes its own elements of the sums, from whole rows of both operands. It reads those of
// the right operand straight from shared memory, so no shuffle goes through the LDS.
#pragma once

#include "kernels/portable/tile/product.h"

namespace opkiln::tile::detail {

template <typename T>
constexpr bool kHasInstruction =
    OPKILN_HAS_MMA_K16 || OPKILN_HAS_MFMA || OPKILN_HAS_WMMA_GFX11 || OPKILN_HAS_WMMA_GFX12 ||
    (OPKILN_HAS_MATRIX_CORES && kIsSame<T, Half>);

using WholeRow = Vector<uint32_t, kSize / 2>;

// Returns the word of the lane that shares this one's rows, and whose lane_in_row() is `position`.
OPKILN_DEVICE uint32_t from_lane_in_row(uint32_t word, uint32_t position) {
#if defined(OPKILN_PERMUTES_QUADS)
  if (position < 2) {
    return position ? vendor::permute_quad<0x55>(word) : vendor::permute_quad<0>(word);
  }
  return position == 2 ? vendor::permute_quad<0xaa>(word) : vendor::permute_quad<0xff>(word);
#else
  return shuffle_xor(word, (position ^ lane_in_row()) * kLaneStride);
#endif
}

OPKILN_DEVICE Vector<WholeRow, kRows> whole_rows(const PackedTile& tile) {
  constexpr uint32_t kInRun = kRun / 2;
  const auto own = bit_cast<Vector<Vector<uint32_t, kColumns / 2>, kRows>>(tile);
  Vector<WholeRow, kRows> rows;
#pragma unroll
  for (uint32_t r = 0; r < kRows; ++r) {
#pragma unroll
    for (uint32_t k = 0; k < kSize / 2; ++k) {
      const uint32_t run = k / kInRun;
      rows[r][k] =
          from_lane_in_row(own[r][run / kLanesPerRow * kInRun + k % kInRun], run % kLanesPerRow);
    }
  }
  return rows;
}

template <typename T>
OPKILN_DEVICE float dot_pairs(uint32_t a, uint32_t b, float sum) {
#if defined(OPKILN_DOTS_FP16_PAIRS)
  if constexpr (kIsSame<T, Half>) return vendor::dot_fp16_pairs(a, b, sum);
#endif
  const auto left = opkiln::widen(bit_cast<Vector<T, 2>>(a)),
             right = opkiln::widen(bit_cast<Vector<T, 2>>(b));
  return fma(left[1], right[1], fma(left[0], right[0], sum));
}

// Adds to the lane's column c. A GEMM takes one column at a time, as a whole right operand would
// fill 32 registers.
template <typename T>
OPKILN_DEVICE void add_to_column(Tile<float>& sums, uint32_t c, const Vector<WholeRow, kRows>& a,
                                 const WholeRow& b) {
#pragma unroll
  for (uint32_t k = 0; k < kSize / 2; ++k) {
#pragma unroll
    for (uint32_t r = 0; r < kRows; ++r) sums[r][c] = dot_pairs<T>(a[r][k], b[k], sums[r][c]);
  }
#pragma unroll
  for (uint32_t r = 0; r < kRows; ++r) vendor::compute_now(sums[r][c]);
}

}  // namespace opkiln::tile::detail
