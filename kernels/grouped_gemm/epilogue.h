// The epilogue: adds the bias to the fp32 sums, applies the activation, and rounds once.
//
// A lane holds short runs of several rows, whose stores would each fill only part of a sector. So
// the sums go through shared memory (LDS), one strip of 16 rows from each warp at a time, and
// neighbouring threads then store neighbouring columns.
#pragma once

#include "kernels/activation/functions.h"
#include "kernels/grouped_gemm/operands.h"

namespace opkiln::grouped {

template <typename V>
struct Strips {
  // The padding moves each row's runs to other banks than those of the row above.
  static constexpr uint32_t kPadding = tile::kRun == 2 ? 8 : 4;
  alignas(16) float sums[V::kWarpsDown * tile::kSize][V::kColumns + kPadding];
};

template <typename V>
OPKILN_DEVICE void share_strip(Strips<V>& strips, const Vector<Tile<float>, V::kN>& tiles) {
  constexpr uint32_t kRun = tile::kRun < 4 ? tile::kRun : 4;
  using Runs = Vector<Vector<Vector<float, kRun>, tile::kColumns / kRun>, tile::kRows>;
  float* const corner = &strips.sums[warp_row<V>() * tile::kSize + tile::row(0)]
                                    [warp_column<V>() * V::kN * tile::kSize + tile::column(0)];
#pragma unroll
  for (uint32_t n = 0; n < V::kN; ++n) {
    const Runs runs = bit_cast<Runs>(tiles[n]);
    tile::for_each([&](uint32_t r, uint32_t c) {
      float* const row = corner + tile::row_offset(r) * (V::kColumns + Strips<V>::kPadding);
      if (c % kRun == 0)
        store_shared(row + n * tile::kSize + tile::column_offset(c), runs[r][c / kRun]);
    });
  }
}

// The whole block must call this.
template <typename V>
OPKILN_DEVICE void finish(const GroupedGemm& job, const Place& place, const Sums<V>& sums,
                          Strips<V>& strips) {
  using T = typename V::T;
  constexpr uint32_t kWidth = 4, kThreadsInRow = V::kColumns / kWidth;
  constexpr uint32_t kRowsInRound = V::kThreads / kThreadsInRow;
  constexpr uint32_t kRounds = V::kWarpsDown * tile::kSize / kRowsInRound;
  static_assert(kRounds * kRowsInRound == V::kWarpsDown * tile::kSize);

  const uint32_t x = thread_index() % kThreadsInRow * kWidth, column = place.left + x;
  const uint32_t height = column < job.columns ? place.height : 0;
  T* const output = static_cast<T*>(job.output) + uint64_t{place.top} * job.columns + column;
  Vector<float, kWidth> bias = {};
  if (job.bias != nullptr && height > 0) {
    const T* const biases = static_cast<const T*>(job.bias) + uint64_t{place.group} * job.columns;
    bias = widen(load<kWidth>(biases + column));
  }

#pragma unroll
  for (uint32_t m = 0; m < V::kM; ++m) {
    if (m > 0) block_barrier();  // Nobody still reads the strips before.
    share_strip(strips, sums[m]);
    block_barrier();
    with_function(job.function, [&](auto function) {
#pragma unroll 2
      for (uint32_t round = 0; round < kRounds; ++round) {
        const uint32_t y = round * kRowsInRound + thread_index() / kThreadsInRow;
        const uint32_t row = (y / tile::kSize * V::kM + m) * tile::kSize + y % tile::kSize;
        const auto values = map([&](float sum, float bias) { return function(sum + bias).value; },
                                load_shared<kWidth>(&strips.sums[y][x]), bias);
        if (row < height) store(output + uint64_t{row} * job.columns, round_to<T>(values));
      }
    });
  }
}

}  // namespace opkiln::grouped
