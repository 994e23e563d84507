// A warpgroup's GEMM of 64 rows, which runs while its warps do other work. Only for GPUs with
// OPKILN_HAS_WGMMA. All four warps make each call.
//
// Each warp has a strip of 16 rows of the sums, as the same Tiles that tile::gemm() fills. So
// whatever is written for those serves here too.
#pragma once

#include "kernels/portable/warpgroup/operand.h"

namespace opkiln::warpgroup {

constexpr uint32_t kRows = kWarps * tile::kSize;

template <uint32_t kN>
using Strip = tile::Tiles<float, 1, kN>;

namespace detail {

template <uint32_t kN>
OPKILN_DEVICE void pin(Strip<kN>& sums) {
  tile::for_each<1, kN>([&](tile::Element i) { vendor::pin(sums[i]); });
}

template <typename T, bool kAccumulates, uint32_t kN, typename A, typename B>
OPKILN_DEVICE void start_tile(Strip<kN>& sums, const A& a, const B& b, uint32_t k) {
  constexpr bool kIsBFloat16 = kIsSame<T, BFloat16>;
  // The instruction takes 8 columns at a time, and for those a lane's upper row before its lower.
  float* registers[8 * kN];
  tile::for_each<1, kN>(
      [&](tile::Element i) { registers[8 * i.n + i.c / 2 * 4 + 2 * i.r + i.c % 2] = &sums[i]; });
  if constexpr (requires { a.tiles; }) {
    const tile::PackedTile& words = a.tiles[0][k];
    const uint32_t* const in_order[] = {&words[0], &words[2], &words[1], &words[3]};
    vendor::start_product<kIsBFloat16, kAccumulates, false, B::kIsTransposed>(registers, in_order,
                                                                              b[k]);
  } else {
    vendor::start_product<kIsBFloat16, kAccumulates, A::kIsTransposed, B::kIsTransposed>(
        registers, a[k], b[k]);
  }
}

template <typename T, uint32_t kK, bool kAccumulates, uint32_t kN, typename A, typename B>
OPKILN_DEVICE void start(Strip<kN>& sums, const A& a, const B& b) {
  if (kAccumulates) pin(sums);
  vendor::begin_products();
  start_tile<T, kAccumulates>(sums, a, b, 0);
#pragma unroll
  for (uint32_t k = 1; k < kK; ++k) start_tile<T, true>(sums, a, b, k);
  vendor::commit_products();
}

}  // namespace detail

// Starts sums = a * b, or sums += a * b, over kK tiles. `b` is an Operand's view. `a` is one too,
// or is a tile::InRegisters of the warp's strip. None of the three may change until it is finished.
template <typename T, uint32_t kK, uint32_t kN, typename A, typename B>
OPKILN_DEVICE void start_gemm(Strip<kN>& sums, const A& a, const B& b) {
  detail::start<T, kK, false>(sums, a, b);
}

template <typename T, uint32_t kK, uint32_t kN, typename A, typename B>
OPKILN_DEVICE void start_adding(Strip<kN>& sums, const A& a, const B& b) {
  detail::start<T, kK, true>(sums, a, b);
}

// Waits for all the warp's GEMMs but the latest few. It takes the sums of those that it waits for.
template <uint32_t kLatest, typename... Sums>
OPKILN_DEVICE void finish_gemms_but(Sums&... sums) {
  vendor::finish_products_but<kLatest>();
  (detail::pin(sums), ...);
}

}  // namespace opkiln::warpgroup
