// Attention's two GEMMs, query * transpose(key) and weights * value, for one warp.
//
// A strip is a row of 16x16 MMA fragments. A warp keeps 16 rows of one operand in a strip of
// registers, and reads the other operand from shared memory (LDS), where the block has staged it.
//
// Where the matrix cores take subnormals for zero, every row of either operand is scaled by a power
// of two, and the sums are scaled back.
#pragma once

#include "kernels/attention/arrange.h"
#include "kernels/portable/tile/subnormals.h"

namespace opkiln::attention {

template <typename T, uint32_t kTiles>
using Strip = Vector<Tile<T>, kTiles>;

// Calls `function(t, r, c)` for each of the lane's elements of a strip.
template <uint32_t kTiles, typename Function>
OPKILN_DEVICE void for_each(Function function) {
#pragma unroll
  for (uint32_t t = 0; t < kTiles; ++t) {
    tile::for_each([&](uint32_t r, uint32_t c) { function(t, r, c); });
  }
}

template <uint32_t kTiles, typename T>
OPKILN_DEVICE Strip<T, kTiles> load_strip(const Matrix<T>& matrix, uint32_t top) {
  Strip<T, kTiles> strip;
#pragma unroll
  for (uint32_t t = 0; t < kTiles; ++t) strip[t] = tile::load(matrix, top, t * tile::kSize);
  return strip;
}

// A strip whose true values are its elements times `factor`.
template <typename T, uint32_t kTiles>
struct Lifted : Strip<T, kTiles> {
  float factor;
};

// Loads the operand that a warp keeps in registers.
template <uint32_t kDepth, typename T>
OPKILN_DEVICE auto load_operand(const Matrix<T>& matrix, uint32_t top) {
  if constexpr (tile::kNeedsScaling<T>) {
    Strip<T, kDepth> strip = load_strip<kDepth>(matrix, top);
    const float factor = tile::lift_rows(strip);
    return Lifted<T, kDepth>{strip, factor};
  } else {
    return load_strip<kDepth>(matrix, top);
  }
}

template <typename T, uint32_t kDepth>
using Held = decltype(load_operand<kDepth>(Matrix<T>{}, 0));

// Stores a strip, after multiplying the lane's row r by `factor(r)`.
template <typename T, uint32_t kTiles, typename Factor>
OPKILN_DEVICE void store_strip(const Matrix<T>& matrix, uint32_t top, uint32_t left,
                               Strip<float, kTiles> strip, Factor factor) {
  for_each<kTiles>([&](uint32_t t, uint32_t r, uint32_t c) { strip[t][r][c] *= factor(r); });
#pragma unroll
  for (uint32_t t = 0; t < kTiles; ++t) {
    tile::store(matrix, top, left + t * tile::kSize, tile::round_to<T>(strip[t]));
  }
}

// kCount rows of a head, staged in shared memory. The padding of each row avoids bank conflicts.
// If the rows are scaled, it also holds the row's factor.
template <typename T, uint32_t kCount, uint32_t kDepth>
struct alignas(16) Staged {
  static constexpr uint32_t kStride = kDepth * tile::kSize + 8;
  T rows[kCount][kStride];

  OPKILN_DEVICE void start_copy_from(const Matrix<T>& matrix, uint32_t top) {
    constexpr uint32_t kThreadsInRow = kDepth * 2, kRowsAtOnce = kThreads / kThreadsInRow;
    const uint32_t x = thread_index() % kThreadsInRow * 8, first = thread_index() / kThreadsInRow;
    // A head of 16 may leave whole warps with nothing to copy.
    if (kRowsAtOnce > kCount && first >= kCount) return;
    const T* from = matrix.at(top + first, x);
#pragma unroll
    for (uint32_t i = 0; i < kCount; i += kRowsAtOnce) {
      if constexpr (tile::kNeedsScaling<T>) {
        Vector<T, 8> part = {};
        if (matrix.has(top + first + i, x)) part = load<8>(from + i * matrix.stride);
        const uint64_t lanes = ((1ull << kThreadsInRow) - 1) << (lane_index() - x / 8);
        const float factor = tile::lift(part, lanes);
        store_shared(&rows[first + i][x], part);
        if (x == 0) store_shared(&rows[first + i][kStride - 8], bit_cast<Vector<T, 2>>(factor));
      } else {
        start_copy(&rows[first + i][x], from + i * matrix.stride, matrix.has(top + first + i, x));
      }
    }
  }

  // Returns the dot products of the held rows with kTiles * 16 staged rows, from row `top` on.
  template <uint32_t kTiles>
  OPKILN_DEVICE Strip<float, kTiles> dot(const Held<T, kDepth>& held, uint32_t top) const {
    Strip<float, kTiles> sums = {};
#pragma unroll
    for (uint32_t d = 0; d < kDepth; ++d) {
      const tile::Left<T> left = tile::left(held[d]);
#pragma unroll
      for (uint32_t t = 0; t < kTiles; ++t) {
        tile::multiply_add(sums[t], left, tile::right_at(corner(top, t, d), kStride));
      }
    }
    if constexpr (tile::kNeedsScaling<T>) {
      for_each<kTiles>([&](uint32_t t, uint32_t r, uint32_t c) {
        sums[t][r][c] *= held.factor * factor_of(top, t, c);
      });
    }
    return sums;
  }

  // Adds weights * (the staged rows from `top` on) to `sums`, taking their columns from `first` on.
  // Weights that need scaling are scaled, and come back here with kIsScaled.
  template <bool kIsScaled = false, uint32_t kSums, uint32_t kTiles>
  OPKILN_DEVICE void add_to(Strip<float, kSums>& sums, const Strip<float, kTiles>& weights,
                            uint32_t top, uint32_t first = 0) const {
    if constexpr (tile::kNeedsScaling<T> && !kIsScaled) {
      Strip<float, kTiles> scaled = weights;
      for_each<kTiles>(
          [&](uint32_t t, uint32_t r, uint32_t c) { scaled[t][r][c] *= factor_of(top, t, c); });
      const float factor = tile::fit_rows(scaled);
      Strip<float, kSums> terms = {};
      add_to<true>(terms, scaled, top, first);
      for_each<kSums>([&](uint32_t d, uint32_t r, uint32_t c) {
        sums[d][r][c] = fma(terms[d][r][c], factor, sums[d][r][c]);
      });
      return;
    }
#pragma unroll
    for (uint32_t t = 0; t < kTiles; ++t) {
      const tile::Left<T> left = tile::left(tile::round_to<T>(weights[t]));
#pragma unroll
      for (uint32_t d = 0; d < kSums; ++d) {
        const T* right = corner(top, t, d) + first;
        tile::multiply_add(sums[d], left, tile::transposed_right_at(right, kStride));
      }
    }
  }

  OPKILN_DEVICE const T* corner(uint32_t top, uint32_t t, uint32_t d) const {
    return &rows[top + t * tile::kSize][d * tile::kSize];
  }

  // Returns the factor of the staged row that column c of tile t of the scores stands for.
  OPKILN_DEVICE float factor_of(uint32_t top, uint32_t t, uint32_t c) const {
    return bit_cast<float>(load_shared<2>(corner(top + tile::column(c), t, kDepth)));
  }
};

// One float for each of kCount rows, staged in shared memory.
template <uint32_t kCount>
struct alignas(16) StagedFloats {
  float values[kCount];

  OPKILN_DEVICE void start_copy_from(const float* padded_row) {
    const uint32_t at = thread_index() * 4;
    if (at < kCount) start_copy(values + at, padded_row + at, true);
  }

  // Stands in for the copy of a mask that hides only the padding, which starts at row `end`.
  OPKILN_DEVICE void mask_padding(uint32_t first, uint32_t end) {
    const uint32_t at = thread_index();
    if (at < kCount) values[at] = first + at < end ? 0.0f : -kInfinity;
  }

  // Returns the floats of kTiles * 16 rows from `top` on, broadcast to every row of a strip.
  template <uint32_t kTiles>
  OPKILN_DEVICE Strip<float, kTiles> as_columns(uint32_t top) const {
    Strip<float, kTiles> strip;
#pragma unroll
    for (uint32_t t = 0; t < kTiles; ++t)
      strip[t] = tile::load_shared(values + top + t * tile::kSize, 0);
    return strip;
  }
};

}  // namespace opkiln::attention
