// A warp's GEMM over panels without matrix cores, for the first kTokens of the 16 tokens.
//
// A lane multiplies the weights that it has decoded by each token's inputs for the same features.
// The four lanes of a row add up their sums once, at the end.
#pragma once

#include "kernels/fp6/narrowing.h"
#include "kernels/fp6/panel.h"
#include "kernels/portable/reduce.h"
#include "kernels/portable/tile/arithmetic.h"

namespace opkiln::fp6 {

#if defined(OPKILN_DOTS_FP16_PAIRS)
constexpr bool kHasFp16Dot = true;
#else
constexpr bool kHasFp16Dot = false;
#endif

template <typename T, uint32_t kTokens>
class VectorUnitGemm {
  static constexpr bool kNarrows = kIsSame<T, BFloat16> && kHasFp16Dot;

 public:
  // The true sums are those of finish() times this.
  static constexpr float kFactor = kNarrows ? 1.0f : kFp16Bias;

  OPKILN_DEVICE void add(const Panel& panel) {
    const Pairs inputs = inputs_of(panel);
    // Hoisted out of the main loop, each token's source lane would hold a register.
    const uint32_t part = opaque(tile::lane_in_row()) % kParts;
#pragma unroll
    for (uint32_t k = 0; k < kPairs; ++k) {
#pragma unroll
      for (uint32_t partner = 0; partner < kSharing; ++partner) {
        Vector<uint32_t, kTokensInLane> pairs;
#pragma unroll
        for (uint32_t t = 0; t < kTokensInLane; ++t) {
          pairs[t] = shuffle_xor(inputs[row_of(t)][k], xor_mask_to(t, part, partner));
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

  OPKILN_DEVICE Sums finish() {
    if constexpr (kNarrows) {
      scale_tokens([&](uint32_t r) { return kFp16Bias / narrowings_[r].scale(); });
    }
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

  using Pairs = Vector<Vector<uint32_t, kPairs>, tile::kRows>;

  // The inputs of a lane's t-th token are in this row of another lane, which has the same part or,
  // with `partner` set, its neighbour's.
  OPKILN_DEVICE static constexpr uint32_t row_of(uint32_t t) {
    return t * kSharing * tile::kRows / tile::kSize;
  }
  OPKILN_DEVICE static uint32_t xor_mask_to(uint32_t t, uint32_t part, uint32_t partner = 0) {
    return tile::detail::xor_mask_to(t * kSharing + part % kSharing, part ^ partner);
  }

  OPKILN_DEVICE static uint32_t from_neighbour(uint32_t word) {
#if defined(OPKILN_PERMUTES_QUADS)
    return vendor::permute_quad<0b10'11'00'01>(word);
#else
    return shuffle_xor(word, 1);
#endif
  }

  // The weights are a pair of fp16, whatever the inputs are.
  OPKILN_DEVICE static float dot(uint32_t weights, uint32_t inputs, float sum) {
    if constexpr (kIsSame<T, Half> || kNarrows) {
      return tile::detail::dot_pairs<Half>(weights, inputs, sum);
    }
    const auto left = widen(bit_cast<Vector<Half, 2>>(weights));
    const auto right = widen(bit_cast<Vector<T, 2>>(inputs));
    return fma(left[1], right[1], fma(left[0], right[0], sum));
  }

  OPKILN_DEVICE Pairs inputs_of(const Panel& panel) {
    if constexpr (!kNarrows) {
      return bit_cast<Pairs>(panel.inputs);
    } else {
      const auto inputs = bit_cast<Vector<Narrowing::Inputs, tile::kRows>>(panel.inputs);
      bool overflows = false;
#pragma unroll
      for (uint32_t r = 0; r <= row_of(kTokensInLane - 1); ++r) {
        overflows |= narrowings_[r].overflows(inputs[r]);
      }
      if (vendor::ballot(overflows)) {
        scale_tokens([&](uint32_t r) { return narrowings_[r].fit(inputs[r]); });
      }
      Pairs narrowed;
#pragma unroll
      for (uint32_t r = 0; r < tile::kRows; ++r) narrowed[r] = narrowings_[r].narrow(inputs[r]);
      return narrowed;
    }
  }

  // Multiplies each token's sums by what `factor_of(r)` gives in the lanes that hold its inputs.
  template <typename Function>
  OPKILN_DEVICE void scale_tokens(Function factor_of) {
    Vector<float, tile::kRows> factors;
#pragma unroll
    for (uint32_t r = 0; r < tile::kRows; ++r) factors[r] = factor_of(r);
    const uint32_t part = opaque(tile::lane_in_row()) % kParts;
#pragma unroll
    for (uint32_t t = 0; t < kTokensInLane; ++t) {
      const float factor = shuffle_xor(factors[row_of(t)], xor_mask_to(t, part));
#pragma unroll
      for (float& sum : sums_[t].elements) sum *= factor;
    }
  }

  Narrowing narrowings_[tile::kRows];
  Vector<Vector<float, kChannels>, kTokensInLane> sums_ = {};
};

}  // namespace opkiln::fp6
