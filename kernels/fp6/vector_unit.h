// A warp's GEMM over panels without matrix cores, for the first kTokens of the 16 tokens.
//
// A lane multiplies the weights that it has decoded by each token's inputs for the same features.
// The four lanes of a row add up their sums once, at the end.
#pragma once

#include "kernels/fp6/panel.h"
#include "kernels/portable/reduce.h"
#include "kernels/portable/tile/arithmetic.h"

namespace opkiln::fp6 {

template <typename T, uint32_t kTokens>
class VectorUnitGemm {
 public:
  // The true sums are those of sums() times this.
  static constexpr float kFactor = kFp16Bias;

  OPKILN_DEVICE void add(const Panel& panel) {
    const auto inputs = bit_cast<Vector<Vector<uint32_t, kPairs>, tile::kRows>>(panel.inputs);
    // Hoisted out of the main loop, each token's source lane would hold a register.
    const uint32_t part = opaque(tile::lane_in_row()) % kParts;
#pragma unroll
    for (uint32_t k = 0; k < kPairs; ++k) {
#pragma unroll
      for (uint32_t partner = 0; partner < kSharing; ++partner) {
        Vector<uint32_t, kTokensInLane> pairs;
#pragma unroll
        for (uint32_t t = 0; t < kTokensInLane; ++t) {
          const uint32_t token = t * kSharing + part % kSharing;
          pairs[t] = shuffle_xor(inputs[t * kSharing * tile::kRows / tile::kSize][k],
                                 tile::detail::xor_mask_to(token, part ^ partner));
        }
#pragma unroll
        for (uint32_t i = 0; i < kChannels; ++i) {
          const auto four = panel.codes[i % tile::kRows][0].as_fp16(i / tile::kRows, k / 2);
          const uint32_t own = bit_cast<Vector<uint32_t, 2>>(four)[k % 2];
          const uint32_t weights = partner ? from_neighbour(own) : own;
#pragma unroll
          for (uint32_t t = 0; t < kTokensInLane; ++t) {
            sums_[t][i] = dot(weights, pairs[t], sums_[t][i]);
          }
        }
      }
      sums_ = opaque(sums_);  // Or the compiler would do all the shuffles first, and spill them.
    }
  }

  OPKILN_DEVICE Sums sums() const {
    Sums tiles = {};
#pragma unroll
    for (uint32_t token = 0; token < kTokens; ++token) {
      const bool is_own = tile::lane_in_row() % kSharing == token % kSharing;
      const uint32_t c = token / (tile::kRun * kParts) * tile::kRun + token % tile::kRun;
#pragma unroll
      for (uint32_t i = 0; i < kChannels; ++i) {
        const float sum = tile::reduce_row(is_own ? sums_[token / kSharing][i] : 0.0f, Sum{});
        float& element = tiles[i / tile::kRows][i % tile::kRows][c];
        element = tile::column(c) == token ? sum : element;
      }
    }
    return tiles;
  }

 private:
  static constexpr uint32_t kChannels = kQuarters * tile::kRows, kPairs = 2 * Codes::kWords;

  // A lane has registers for the sums of eight tokens. With more, two neighbours share their
  // weights and take alternate tokens.
  static constexpr uint32_t kSharing = kTokens > 8 ? 2 : 1, kTokensInLane = kTokens / kSharing;

  OPKILN_DEVICE static uint32_t from_neighbour(uint32_t word) {
#if defined(OPKILN_PERMUTES_QUADS)
    return vendor::permute_quad<0b10'11'00'01>(word);
#else
    return shuffle_xor(word, 1);
#endif
  }

  // The weights are a pair of fp16, whatever the inputs are.
  OPKILN_DEVICE static float dot(uint32_t weights, uint32_t inputs, float sum) {
    if constexpr (kIsSame<T, Half>) return tile::detail::dot_pairs<T>(weights, inputs, sum);
    const auto left = widen(bit_cast<Vector<Half, 2>>(weights));
    const auto right = widen(bit_cast<Vector<T, 2>>(inputs));
    return fma(left[1], right[1], fma(left[0], right[0], sum));
  }

  Vector<Vector<float, kChannels>, kTokensInLane> sums_ = {};
};

}  // namespace opkiln::fp6
