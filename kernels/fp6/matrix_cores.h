// A warp's GEMM over panels on the matrix cores, which takes the weights straight from registers.
#pragma once

#include "kernels/fp6/panel.h"
#include "kernels/portable/tile/subnormals.h"

namespace opkiln::fp6 {

template <typename T>
class MatrixCoreGemm {
 public:
  // The true sums are those of finish() times this. The matrix cores multiply fp16 subnormals
  // exactly, so the weights go in as they are decoded, except where the inputs are lifted too.
  static constexpr float kFactor = tile::kNeedsScaling<T> ? 0x1p-10f
                                   : kIsSame<T, Half>     ? kFp16Bias
                                                          : 1.0f;

  OPKILN_DEVICE void add(const Panel& panel) {
    const auto inputs = bit_cast<Values>(panel.inputs);
    if constexpr (tile::kNeedsScaling<T>) {
      lift_and_multiply(panel.codes, inputs);
    } else {
      multiply(panel.codes, inputs);
    }
  }

  OPKILN_DEVICE Sums finish() const { return sums_; }

 private:
  static constexpr uint32_t kTiles = kPanel / tile::kSize;

  // The lane's weights or inputs in 16 rows of a panel.
  using Values = InLane<Vector<Vector<T, 4>, Codes::kWords>>;

  // Regroups them as an MMA fragment. The columns are the features in a permuted order, which is
  // harmless because the weights and the inputs come in the same one.
  OPKILN_DEVICE static Tile<T> tile_of(const Values& values, uint32_t t) {
    const auto pieces =
        bit_cast<Vector<Vector<Vector<T, tile::kColumns>, kTiles>, tile::kRows>>(values);
    Tile<T> tile;
#pragma unroll
    for (uint32_t r = 0; r < tile::kRows; ++r) tile[r] = pieces[r][t];
    return tile;
  }

  OPKILN_DEVICE static Values weights_of(const InLane<Codes>& codes, uint32_t quarter) {
    Values weights;
    for_each_part([&](uint32_t r, uint32_t i) {
#pragma unroll
      for (uint32_t word = 0; word < Codes::kWords; ++word) {
        if constexpr (kIsSame<T, Half>) {
          weights[r][i][word] = codes[r][i].as_fp16(quarter, word);
        } else {
          weights[r][i][word] = codes[r][i].as_bf16(quarter, word);
        }
      }
    });
    if constexpr (tile::kNeedsScaling<T>) return times<15 - 3>(weights);
    return weights;
  }

  // gfx11's WMMA wants a whole row in both halves of the warp. tile::left() gets it with three
  // instructions of the vector unit for each word, which is more than decoding the word took. These
  // two shuffles go through the LDS, which the main loop has no other use for.
  OPKILN_DEVICE static tile::Left<T> left_of(const Tile<T>& weights) {
    if constexpr (OPKILN_HAS_WMMA_GFX11) {
      const uint32_t half = lane_index() & tile::kSize;
      const Tile<T> row[] = {shuffle_xor(weights, half), shuffle_xor(weights, half ^ tile::kSize)};
      return bit_cast<tile::Left<T>>(row);
    } else {
      return tile::left(weights);
    }
  }

  OPKILN_DEVICE void multiply(const InLane<Codes>& codes, const Values& values) {
    Vector<tile::Right<T>, kTiles> inputs;
#pragma unroll
    for (uint32_t t = 0; t < kTiles; ++t) inputs[t] = tile::right(tile_of(values, t));
#pragma unroll
    for (uint32_t quarter = 0; quarter < kQuarters; ++quarter) {
      const Values weights = weights_of(codes, quarter);
#pragma unroll
      for (uint32_t t = 0; t < kTiles; ++t) {
        tile::multiply_add(sums_[quarter], left_of(tile_of(weights, t)), inputs[t]);
      }
      // Or clang would do all the shuffles first, and take every register for them.
      if constexpr (OPKILN_HAS_WMMA_GFX11) vendor::scheduling_barrier();
    }
  }

  // The rest is for matrix cores that take subnormals for zero (tile/subnormals.h).

  OPKILN_DEVICE void lift_and_multiply(const InLane<Codes>& codes, Values inputs) {
    Values lifted = times<10>(inputs);
    // A row that is too large to lift is rare. Its token's sums are lowered for this one panel.
    const bool has_large_row = has_infinity(lifted);
    float factor = kFactor;
    if (has_large_row) {
      factor = tile::lift_rows(inputs);
      lifted = inputs;
      scale_tokens(factor == kFactor ? 1.0f : kFactor);
    }
    multiply(codes, lifted);
    if (has_large_row) scale_tokens(factor / kFactor);
  }

  template <uint32_t kExponent>
  OPKILN_DEVICE static Values times(const Values& values) {
    auto pairs = bit_cast<Vector<uint32_t, sizeof(Values) / 4>>(values);
#pragma unroll
    for (uint32_t& pair : pairs.elements) pair = scale_pair<T, kExponent>(pair);
    return bit_cast<Values>(pairs);
  }

  // Any infinity in a row shows in that row's products with the others. Those take the matrix
  // cores four instructions, where the vector unit would need two dozen.
  OPKILN_DEVICE static bool has_infinity(const Values& values) {
    Tile<float> products = {};
#pragma unroll
    for (uint32_t t = 0; t < kTiles; ++t) {
      tile::multiply_add(products, tile::left(tile_of(values, t)), tile::right(tile_of(values, t)));
    }
    return vendor::ballot(!is_finite(products[0][0]));
  }

  // A token is a row of the inputs, and a column of the sums.
  OPKILN_DEVICE void scale_tokens(float factor_of_row) {
    const auto factors = tile::of_columns(factor_of_row);
#pragma unroll
    for (Tile<float>& sums : sums_.elements) {
      tile::for_each([&](uint32_t r, uint32_t c) { sums[r][c] *= factors[c]; });
    }
  }

  Sums sums_ = {};
};

}  // namespace opkiln::fp6
