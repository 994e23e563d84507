// A token's softmax over the experts, and its choice of the best k.
//
// A warp takes one token. It finds each choice in a pass of its own over the logits, which are in
// the cache after the first. Nothing is held for each expert or choice, so neither has a limit.
#pragma once

#include "kernels/portable/integers.h"
#include "kernels/portable/math.h"
#include "kernels/portable/reduce.h"
#include "kernels/rows/span.h"

namespace opkiln::moe {

// An expert and its logit, as one integer that is larger for the better expert. Of equal logits the
// lower index wins, and a NaN beats every number, as it does in torch.topk.
struct Candidate {
  uint64_t key;

  OPKILN_DEVICE static Candidate of(uint32_t expert, float logit) {
    const uint32_t bits = logit == logit ? bit_cast<uint32_t>(logit + 0.0f) : ~kSign;  // -0 is 0.
    return {uint64_t{bits & kSign ? ~bits : bits | kSign} << 32 | ~expert};
  }

  OPKILN_DEVICE uint32_t expert() const { return ~static_cast<uint32_t>(key); }
  OPKILN_DEVICE float logit() const {
    const uint32_t ordered = key >> 32;
    return bit_cast<float>(ordered & kSign ? ordered ^ kSign : ~ordered);
  }

  static constexpr uint32_t kSign = 1u << 31;
};

// Better than every expert.
constexpr uint64_t kAboveAll = ~0ull;

// One token's logits.
class Logits {
 public:
  OPKILN_DEVICE Logits(const rows::Operand& matrix, uint32_t token, uint32_t experts)
      : row_(address_of(matrix, token), matrix.dtype), experts_(experts) {}

  // Returns the best expert whose key is less than `bound`.
  OPKILN_DEVICE Candidate best_below(uint64_t bound) const {
    uint64_t best = 0;
    for_each([&](uint32_t expert, float logit) {
      const uint64_t key = Candidate::of(expert, logit).key;
      if (key < bound) best = larger(best, key);
    });
    return {wave_reduce(best, [](uint64_t a, uint64_t b) { return larger(a, b); })};
  }

  OPKILN_DEVICE float sum_of_weights(float peak) const {
    float sum = 0.0f;
    for_each([&](uint32_t, float logit) { sum += weight(logit, peak); });
    return wave_reduce(sum, Sum{});
  }

  OPKILN_DEVICE static float weight(float logit, float peak) {
    return exp2((logit - peak) * kLog2E);
  }

 private:
  template <typename Visit>
  OPKILN_DEVICE void for_each(Visit visit) const {
#pragma unroll 1
    for (uint32_t expert = lane_index(); expert < experts_; expert += kWaveSize) {
      visit(expert, row_(rows::Packet<1>{expert, 1, 0})[0]);
    }
  }

  rows::AnySpan row_;
  uint32_t experts_;
};

}  // namespace opkiln::moe
