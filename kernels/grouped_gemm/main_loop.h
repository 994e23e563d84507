// The portable main loop, which walks along the depth and leaves each warp with its tiles of the
// sums.
#pragma once

#include "kernels/grouped_gemm/operands.h"
#include "kernels/portable/pipeline.h"

namespace opkiln::grouped {

// One step on matrix cores that take subnormals for zero (kernels/portable/tile/subnormals.h). Each
// row of the input is lifted by itself, and the weights 16 columns at a time.
template <typename V>
OPKILN_DEVICE void add_lifted(Sums<V>& sums, const Stage<V>& stage) {
  using T = typename V::T;
  constexpr uint32_t kCount = tile::kSlice<V::kK>, kSlices = V::kK / kCount;
  Vector<Vector<Vector<tile::Left<T>, kCount>, kSlices>, V::kM> lefts;
  Vector<float, V::kM> row_factors;
#pragma unroll
  for (uint32_t m = 0; m < V::kM; ++m) {
#pragma unroll
    for (uint32_t k = 0; k < kSlices; ++k) {
      lefts[m][k] = bit_cast<Vector<tile::Left<T>, kCount>>(
          stage.left().template slice<true, kCount>(m, k * kCount));
    }
    row_factors[m] = tile::lift_rows(lefts[m]);
  }
#pragma unroll
  for (uint32_t n = 0; n < V::kN; ++n) {
    Vector<Vector<tile::Right<T>, kCount>, kSlices> right;
#pragma unroll
    for (uint32_t k = 0; k < kSlices; ++k) {
      right[k] = bit_cast<Vector<tile::Right<T>, kCount>>(
          stage.right().template slice<false, kCount>(n, k * kCount));
    }
    const float factor = tile::lift(right, /*lanes=*/~0ull);
#pragma unroll
    for (uint32_t m = 0; m < V::kM; ++m) {
      Tile<float> lifted = {};
#pragma unroll
      for (uint32_t k = 0; k < kSlices; ++k) tile::multiply_add<T>(lifted, lefts[m][k], right[k]);
      tile::for_each([&](uint32_t r, uint32_t c) {
        sums[m][n][r][c] = fma(lifted[r][c], row_factors[m] * factor, sums[m][n][r][c]);
      });
    }
  }
}

// The whole block must call this.
template <typename V>
  requires(V::kStages == kStageCount)
OPKILN_DEVICE void add_products(Sums<V>& sums, Stages<Stage<V>>& stages, const Stream<V>& stream,
                                uint32_t steps) {
  uint32_t planned = 0;
  const auto plan = [&] { return planned++ * V::kStep; };
  pipeline(stages, steps, stream, plan, [&](const Stage<V>& stage, uint32_t) {
    if constexpr (tile::kNeedsScaling<typename V::T>) {
      add_lifted<V>(sums, stage);
    } else {
      tile::gemm<typename V::T, V::kK>(sums, stage.left(), stage.right());
    }
  });
}

}  // namespace opkiln::grouped
