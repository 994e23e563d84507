// The 16x16x16 MMA, sums += a * transpose(b), with 16-bit operands and an fp32 accumulator.
//
// One warp computes it, with mma.sync on NVIDIA, MFMA on CDNA, and WMMA from RDNA 3 on. Where the
// GPU has no instruction for the dtype, the warp uses shuffles and fp32 FMAs.
#pragma once

#include "kernels/portable/math.h"
#include "kernels/portable/tile/operands.h"

namespace opkiln::tile {
namespace detail {

using enum vendor::MatrixInstruction;

// From Turing on, NVIDIA's MMA is 8 columns wide, so a tile takes two. The registers of the A
// fragment go down the rows first.
template <typename T>
OPKILN_DEVICE void with_mma(Tile<float>& sums, const Left<T>& a, const Right<T>& b) {
  const uint32_t left[] = {a.words[0], a.words[2], a.words[1], a.words[3]};
#pragma unroll
  for (uint32_t c = 0; c < 4; c += 2) {
    float four[] = {sums[0][c], sums[0][c + 1], sums[1][c], sums[1][c + 1]};
    if constexpr (OPKILN_HAS_MMA_K16) {
      vendor::multiply_add<kMmaM16N8K16, kIsSame<T, BFloat16>>(left, &b.words[c], four);
    } else {
      vendor::multiply_add<kMmaM16N8K8, kIsSame<T, BFloat16>>(left, &b.words[c], four);
      vendor::multiply_add<kMmaM16N8K8, kIsSame<T, BFloat16>>(left + 2, &b.words[c + 1], four);
    }
#pragma unroll
    for (uint32_t i = 0; i < 4; ++i) sums[i / 2][c + i % 2] = four[i];
  }
}

// Volta's MMA has k = 4, so a tile takes four. A lane's accumulators are ordered by pairs of
// columns, then by rows, then within the pair.
template <typename T>
OPKILN_DEVICE void with_volta(Tile<float>& sums, const Left<T>& a, const Right<T>& b) {
  float eight[8];
  const auto place = [](uint32_t r, uint32_t c) { return c / 2 * 4 + r * 2 + c % 2; };
  for_each([&](uint32_t r, uint32_t c) { eight[place(r, c)] = sums[r][c]; });
#pragma unroll
  for (uint32_t i = 0; i < kSize / 2; i += 2) {
    vendor::multiply_add<kMmaM8N8K4, kIsSame<T, BFloat16>>(&a.words[i], &b.words[i], eight);
  }
  for_each([&](uint32_t r, uint32_t c) { sums[r][c] = eight[place(r, c)]; });
}

// AMD's MFMA and WMMA leave each lane with part of a column, and a Tile holds parts of rows, so the
// operands are swapped to get the transpose. Which k a register stands for does not matter, as it
// is the same in both operands.
template <typename T>
OPKILN_DEVICE void with_mfma_or_wmma(Tile<float>& sums, const Left<T>& a, const Right<T>& b) {
  constexpr bool kIsBFloat16 = kIsSame<T, BFloat16>;
  if constexpr (OPKILN_HAS_MFMA && !OPKILN_HAS_MFMA_BF16_1K && kIsBFloat16) {
    vendor::multiply_add<kMfma16x16x8, kIsBFloat16>(&b.words[0], &a.words[0], &sums[0][0]);
    vendor::multiply_add<kMfma16x16x8, kIsBFloat16>(&b.words[1], &a.words[1], &sums[0][0]);
  } else {
    constexpr auto kWmma = OPKILN_HAS_WMMA_GFX11 ? kWmmaGfx11 : kWmmaGfx12;
    constexpr auto kInstruction = OPKILN_HAS_MFMA ? kMfma16x16x16 : kWmma;
    vendor::multiply_add<kInstruction, kIsBFloat16>(&b.words[0], &a.words[0], &sums[0][0]);
  }
}

// The MMA without matrix cores. For its column j, a lane needs all of row j of b and all of its own
// rows of a. It fetches them by shuffles, from each of the lanes that share a row in turn.
template <typename T>
OPKILN_OUTLINED Tile<float> with_arithmetic(Tile<float> sums, Tile<T> a, Tile<T> b) {
#pragma unroll 1
  for (uint32_t part = 0; part < kLanesPerRow; ++part) {
    const Tile<T> left = shuffle_xor(a, (part ^ lane_in_row()) * kLaneStride);
#pragma unroll
    for (uint32_t c = 0; c < kColumns; ++c) {
      const auto right = widen(shuffle_xor(b[c / kRun], xor_mask_to(column(c), part)));
#pragma unroll
      for (uint32_t r = 0; r < kRows; ++r) {
#pragma unroll
        for (uint32_t k = 0; k < kColumns; ++k) {
          sums[r][c] = fma(widen(left[r])[k], right[k], sums[r][c]);
        }
      }
    }
  }
  return sums;
}

}  // namespace detail

// The MMA: sums[i][j] += a[i][k] * b[j][k], summed over k. T is Half or BFloat16. The whole warp
// must call it.
template <typename T>
OPKILN_DEVICE void multiply_add(Tile<float>& sums, const Left<T>& a, const Right<T>& b) {
  if constexpr (OPKILN_HAS_MMA_K16 || (OPKILN_HAS_MMA && kIsSame<T, Half>)) {
    detail::with_mma(sums, a, b);
  } else if constexpr (detail::kUsesVolta<T>) {
    detail::with_volta(sums, a, b);
  } else if constexpr (OPKILN_HAS_MFMA || OPKILN_HAS_WMMA_GFX11 || OPKILN_HAS_WMMA_GFX12) {
    detail::with_mfma_or_wmma(sums, a, b);
  } else {
    sums = detail::with_arithmetic<T>(sums, bit_cast<Tile<T>>(a), bit_cast<Tile<T>>(b));
  }
}

}  // namespace opkiln::tile
