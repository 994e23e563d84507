// Converts bf16 inputs to fp16, for GPUs that have no matrix cores but a dot product for fp16.
//
// fp16 has the more precision and the less range, so each token is scaled by a power of two that
// follows its largest input so far, as an online softmax follows its largest score. Inputs down to
// 2^-29 of that one are exact, and smaller ones are off by at most 2^-36 of it.
#pragma once

#include "kernels/fp6/panel.h"
#include "kernels/portable/reduce.h"

namespace opkiln::fp6 {

// The scale of the token in one of a lane's rows.
class Narrowing {
 public:
  static constexpr uint32_t kInputs = kPanel / kParts;
  using Inputs = Vector<BFloat16, kInputs>;

  OPKILN_DEVICE float scale() const { return scale_; }

  OPKILN_DEVICE bool overflows(const Inputs& inputs) const {
    return largest_of(inputs) * scale_ >= 0x1p16f;
  }

  // Lowers the scale, if it must, so that the largest input is below 2^13. Later ones then have
  // room to be eight times as large, and this is seldom needed again. Returns the factor that the
  // token's sums must follow. All the lanes of the row must call it.
  OPKILN_DEVICE float fit(const Inputs& inputs) {
    const float largest = min(tile::reduce_row(largest_of(inputs), Max{}), kLargest);
    const float power_of_two = bit_cast<float>(bit_cast<uint32_t>(largest) & 0x7f800000);
    const float previous = scale_;
    scale_ = min(scale_, 0x1p12f / power_of_two);
    return scale_ / previous;
  }

  // Returns the scaled inputs, as pairs of fp16.
  OPKILN_DEVICE Vector<uint32_t, kInputs / 2> narrow(const Inputs& inputs) const {
    const auto scaled = map([&](float input) { return input * scale_; }, inputs);
    Vector<uint32_t, kInputs / 2> pairs;
#pragma unroll
    for (uint32_t i = 0; i < kInputs; i += 2) pairs[i / 2] = pack_fp16(scaled[i], scaled[i + 1]);
    return pairs;
  }

 private:
  OPKILN_DEVICE static float largest_of(const Inputs& inputs) {
    const auto pairs = bit_cast<Vector<uint32_t, kInputs / 2>>(inputs);
    uint32_t largest = 0;
#pragma unroll
    for (const uint32_t pair : pairs.elements) largest = max_of_halves(largest, pair & 0x7fff7fff);
    return bit_cast<float>(max_of_halves(largest, largest << 16) & 0xffff0000);
  }

  float scale_ = 0x1p127f;
};

}  // namespace opkiln::fp6
