// ReLU, SiLU, GELU and GELU's tanh approximation, each with its derivative, for one fp32 value.
//
// To keep up with an H100's memory, a kernel may spend some 35 instructions on a 16-bit element.
// The vendors' erf and tanh, with a division, would take them all. The forms here take one exp2 and
// one reciprocal.
#pragma once

#include "kernels/activation/arguments.h"
#include "kernels/portable/math.h"

namespace opkiln {

// A function's value and its derivative. The compiler drops whichever a kernel does not use.
struct Activated {
  float value;
  float slope;
};

// Returns x * sigmoid(z), given dz/dx. Both tails of the sigmoid are worked out from exp(-|z|), so
// neither cancels or overflows.
OPKILN_DEVICE Activated gate_by_sigmoid(float x, float z, float slope_of_z) {
  const float odds = exp2(-kLog2E * abs(z));
  const float large = quick_reciprocal(1.0f + odds), small = odds * large;
  const float sigmoid = z < 0.0f ? small : large;
  return {x * sigmoid, fma(x * (small * large), slope_of_z, sigmoid)};
}

// GELU's tanh approximation, x * (1 + tanh(u)) / 2, which equals x * sigmoid(2 u).
OPKILN_DEVICE Activated gelu_tanh(float x) {
  constexpr float kLinear = 1.59576912f, kCubic = 0.044715f * kLinear;  // 2 sqrt(2 / pi).
  return gate_by_sigmoid(x, x * fma(kCubic, x * x, kLinear), fma(3 * kCubic, x * x, kLinear));
}

// GELU in its erf form: x times the normal distribution's CDF. That distribution's tail is exp(-x^2
// / 2) times a smooth function of t. The polynomial is a minimax fit to that function, with a
// relative error of 7e-8 near zero and of 7e-6 beyond three standard deviations.
OPKILN_DEVICE Activated gelu(float x) {
  constexpr float kCoefficients[] = {0.044319585f, -0.192502275f, 0.240064815f, -0.0116270361f,
                                     0.14941363f,  0.132949606f,  0.137381658f};
  constexpr float kDensityAtZero = 0.39894228f;
  const float t = quick_reciprocal(fma(0.34375f, abs(x), 1.0f));
  const float bell = exp2(-0.5f * kLog2E * (x * x));
  float polynomial = kCoefficients[0];
#pragma unroll
  for (uint32_t i = 1; i < 7; ++i) polynomial = fma(polynomial, t, kCoefficients[i]);
  const float tail = polynomial * t * bell;
  const float share_below = x < 0.0f ? tail : 1.0f - tail;
  return {x * share_below, fma(x * bell, kDensityAtZero, share_below)};
}

// Calls `use` with the chosen function. The choice is made once, outside the loops.
template <typename Use>
OPKILN_DEVICE void with_function(uint32_t function, Use use) {
  switch (function) {
    case kRelu:  // A NaN passes through.
      return use([](float x) { return x <= 0.0f ? Activated{0.0f, 0.0f} : Activated{x, 1.0f}; });
    case kSilu:
      return use([](float x) { return gate_by_sigmoid(x, x, 1.0f); });
    case kGelu:
      return use([](float x) { return gelu(x); });
    case kGeluTanh:
      return use([](float x) { return gelu_tanh(x); });
    default:
      return use([](float x) { return Activated{x, 1.0f}; });
  }
}

}  // namespace opkiln
