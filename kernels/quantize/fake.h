// Fake quantization: quantizes and dequantizes in place, for quantization-aware training with any
// number of bits.
//
//   value = clamp(round((value - origin) / step), first, last) * step + origin
//
// A row group takes one quantization group in two passes: one finds its range, and one rounds.
#pragma once

#include "kernels/quantize/integers.h"

namespace opkiln {

// The formulas are DeepSpeed's, down to their fp64 steps, as users compare runs bit for bit.
OPKILN_DEVICE void fake_quantize(rows::Streamed& row, const FakeQuantization& op) {
  const rows::AnySpan x = row.of(op.values);
  const auto [low, high] = range_of(row, x, op.has_offset);
  const double span = 2.0 * (0.5f * high - 0.5f * low) + 1e-5;
  float gain = static_cast<float>(op.levels / span), step = static_cast<float>(span / op.levels);
  if (op.has_offset) gain = reciprocal(step, op.divides_quickly);
  if (!op.has_offset) step = reciprocal(gain, op.divides_quickly);
  if (!is_finite(high)) step = kNan;

  const float origin = op.has_offset ? low : 0.0f, first = op.has_offset ? 0.0f : -op.levels / 2;
  // Asymmetric rounding to nearest may reach one level more, which is the group's maximum.
  const float last = first + op.levels - (op.has_offset && op.seed == nullptr ? 0.0f : 1.0f);

  row.for_each([&](CodesAt at) {
    Floats<kCodesInPacket> values = x(at), thresholds;
#pragma unroll
    for (uint32_t i = 0; i < kCodesInPacket; ++i) thresholds.elements[i] = 0.5f;
    if (op.seed != nullptr) {
      const GroupNoise noise(op.seed, row.index());
#pragma unroll
      for (uint32_t i = 0; i < kCodesInPacket; ++i) {
        thresholds.elements[i] = noise.uniform(at.column + i);
      }
    }
    const auto round = [&](float value, float threshold) {
      const float steps = (value - origin) * gain, below = floor(steps), excess = steps - below;
      // Ties go up in asymmetric quantization, and to the even code in symmetric.
      const bool tie_goes_up = op.has_offset || floor(0.5f * below) != 0.5f * below;
      const bool goes_up =
          excess > threshold || (excess == 0.5f && threshold == 0.5f && tie_goes_up);
      return fma(clamp(below + goes_up, first, last), step, origin);
    };
    x.write(at, map(round, values, thresholds));
  });
}

}  // namespace opkiln
