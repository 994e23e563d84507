// A warp's GEMM on one panel of FP6 weights and the inputs of 16 tokens, all in its registers.
#pragma once

#include "kernels/fp6/packing.h"
#include "kernels/portable/tile.h"
#include "kernels/portable/tile/arithmetic.h"
#include "kernels/portable/tile/subnormals.h"

namespace opkiln::fp6 {

constexpr uint32_t kQuarters = Codes::kQuarters;
constexpr uint32_t kPanelTiles = kPanel / tile::kSize;
constexpr uint32_t kPartsInLane = kParts / tile::kLanesPerRow;

// One T for each part (see packing.h) of each of the rows that a lane holds.
template <typename T>
using InLane = Vector<Vector<T, kPartsInLane>, tile::kRows>;

// The lane's weights or inputs in 16 rows of a panel.
template <typename T>
using Values = InLane<Vector<Vector<T, 8>, 2>>;

using Sums = Vector<Tile<float>, kQuarters>;

// Returns `function(r, i, part)` for each of the lane's rows r and each of its parts. `i` counts
// the lane's own parts, and `part` is the index in the whole row.
template <typename Function>
OPKILN_DEVICE auto for_each_part(Function function) {
  InLane<decltype(function(0, 0, 0))> results;
#pragma unroll
  for (uint32_t at = 0; at < tile::kRows * kPartsInLane; ++at) {
    const uint32_t r = at / kPartsInLane, i = at % kPartsInLane;
    results[r][i] = function(r, i, tile::lane_in_row() * kPartsInLane + i);
  }
  return results;
}

// Regroups 16 rows of a panel as MMA fragments. Their columns are the features in a permuted order,
// which is harmless because the weights and the inputs come in the same one.
template <typename T>
OPKILN_DEVICE auto as_tiles(const Values<T>& values) {
  const auto pieces =
      bit_cast<Vector<Vector<Vector<T, tile::kColumns>, kPanelTiles>, tile::kRows>>(values);
  Vector<Tile<T>, kPanelTiles> tiles;
#pragma unroll
  for (uint32_t t = 0; t < kPanelTiles; ++t) {
#pragma unroll
    for (uint32_t r = 0; r < tile::kRows; ++r) tiles[t][r] = pieces[r][t];
  }
  return tiles;
}

// Dequantizes the 16 channels of one quarter of a panel.
template <typename T>
OPKILN_DEVICE Values<T> weights_of(const InLane<Codes>& codes, uint32_t quarter) {
  return for_each_part(
      [&](uint32_t r, uint32_t i, uint32_t) { return codes[r][i].template decoded<T>(quarter); });
}

// Adds the product of one panel and its inputs to the sums.
template <typename T>
OPKILN_DEVICE void add_with_matrix_cores(Sums& sums, const InLane<Codes>& codes, Values<T> values) {
  // Every FP6 weight is a normal fp16, so only the inputs need scaling. A token is a row of the
  // inputs and a column of the sums.
  Vector<float, tile::kColumns> factors;
  if constexpr (tile::kNeedsScaling<T>) factors = tile::of_columns(tile::lift_rows(values));

  Vector<tile::Right<T>, kPanelTiles> inputs;
#pragma unroll
  for (uint32_t t = 0; t < kPanelTiles; ++t) inputs[t] = tile::right(as_tiles<T>(values)[t]);
#pragma unroll
  for (uint32_t quarter = 0; quarter < kQuarters; ++quarter) {
    const auto weights = as_tiles<T>(weights_of<T>(codes, quarter));
    Tile<float> scaled = {}, &terms = tile::kNeedsScaling<T> ? scaled : sums[quarter];
#pragma unroll
    for (uint32_t t = 0; t < kPanelTiles; ++t)
      tile::multiply_add(terms, tile::left(weights[t]), inputs[t]);
    if constexpr (tile::kNeedsScaling<T>) {
      tile::for_each([&](uint32_t r, uint32_t c) {
        sums[quarter][r][c] = fma(scaled[r][c], factors[c], sums[quarter][r][c]);
      });
    }
  }
}

// Does the same without matrix cores, where tile::multiply_add() would call a function, which first
// waits for every load in flight. Here each pair of inputs is shuffled once for all four quarters.
template <typename T>
OPKILN_DEVICE void add_with_arithmetic(Sums& sums, const InLane<Codes>& codes, Values<T> values) {
  using namespace tile::detail;
  constexpr uint32_t kPairs = kPanel / 2 / tile::kLanesPerRow;
  using Pairs = Vector<Vector<uint32_t, kPairs>, tile::kRows>;
  const auto inputs = bit_cast<Pairs>(values);
#pragma unroll
  for (uint32_t k = 0; k < kPairs; ++k) {
#pragma unroll
    for (uint32_t lane = 0; lane < tile::kLanesPerRow; ++lane) {
      Vector<uint32_t, tile::kColumns> of_tokens;
#pragma unroll
      for (uint32_t c = 0; c < tile::kColumns; ++c) {
        of_tokens[c] = shuffle_xor(inputs[c / tile::kRun][k], xor_mask_to(tile::column(c), lane));
      }
#pragma unroll
      for (uint32_t quarter = 0; quarter < kQuarters; ++quarter) {
        const auto weights = bit_cast<Pairs>(weights_of<T>(codes, quarter));
#pragma unroll
        for (uint32_t r = 0; r < tile::kRows; ++r) {
          const uint32_t pair = from_lane_in_row(weights[r][k], lane);
#pragma unroll
          for (uint32_t c = 0; c < tile::kColumns; ++c) {
            sums[quarter][r][c] = dot_pairs<T>(pair, of_tokens[c], sums[quarter][r][c]);
          }
        }
      }
    }
    sums = opaque(sums);  // Or the compiler would do all the shuffles first, and spill them.
  }
}

}  // namespace opkiln::fp6
