// The epilogue: adds the bias to the fp32 sums, applies the activation, rounds once and stores.
#pragma once

#include "kernels/activation/functions.h"
#include "kernels/grouped_gemm/operands.h"

namespace opkiln::grouped {

// Like tile::store(), but each instruction fills whole sectors of 32 bytes. Where a lane has two
// runs of only two columns in a row, it trades one with its neighbour for a run of four.
template <typename T>
OPKILN_DEVICE void store_sectors(const Matrix<T>& matrix, uint32_t top, uint32_t left,
                                 const Tile<T>& values) {
  if constexpr (tile::kRun > 2) {
    tile::store(matrix, top, left, values);
  } else {
    const bool is_odd = tile::lane_in_row() % 2;
    const uint32_t x = left + is_odd * 8 + tile::lane_in_row() / 2 * 4;
    const auto rows = bit_cast<Vector<Vector<uint32_t, 2>, tile::kRows>>(values);
#pragma unroll
    for (uint32_t r = 0; r < tile::kRows; ++r) {
      const uint32_t first = rows[r][0], second = rows[r][1], y = top + tile::row(r);
      const uint32_t theirs = shuffle_xor(is_odd ? first : second, tile::kLaneStride);
      const Vector<uint32_t, 2> four = {is_odd ? theirs : first, is_odd ? second : theirs};
      if (matrix.has(y, x)) store(reinterpret_cast<uint32_t*>(matrix.at(y, x)), four);
    }
  }
}

template <typename V>
OPKILN_DEVICE void finish(const GroupedGemm& job, const Place& place, Sums<V>& sums) {
  using T = typename V::T;
  const Matrix<T> output = {static_cast<T*>(job.output) + uint64_t{place.top} * job.columns,
                            job.columns, place.height, job.columns};
  const uint32_t left = place.left + warp_column<V>() * V::kN * tile::kSize;

  Vector<Tile<T>, V::kN> biases = {};
  if (job.bias != nullptr) {
    // With a stride of zero, every row of a tile is the group's bias.
    const Matrix<T> bias = {static_cast<T*>(job.bias) + uint64_t{place.group} * job.columns, 0,
                            tile::kSize, job.columns};
#pragma unroll
    for (uint32_t n = 0; n < V::kN; ++n) biases[n] = tile::load(bias, 0, left + n * tile::kSize);
  }

  // Unrolled, the activations would be most of the kernel's code. Registers cannot be indexed, so
  // each turn takes the first strip of 16 rows, and moves the others up.
#pragma unroll 1
  for (uint32_t m = 0; m < V::kM; ++m) {
    Vector<Tile<float>, V::kN> strip = sums[0];
#pragma unroll
    for (uint32_t later = 1; later < V::kM; ++later) sums[later - 1] = sums[later];
    with_function(job.function, [&](auto function) {
      tile::for_each<1, V::kN>([&](tile::Element i) {
        float& sum = strip[i.n][i.r][i.c];
        sum = function(sum + widen(biases[i.n][0][i.c])).value;
      });
    });
    const uint32_t top = (warp_row<V>() * V::kM + m) * tile::kSize;
#pragma unroll
    for (uint32_t n = 0; n < V::kN; ++n) {
      store_sectors(output, top, left + n * tile::kSize, tile::round_to<T>(strip[n]));
    }
  }
}

}  // namespace opkiln::grouped
