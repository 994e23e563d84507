// fp16 and bf16, and their conversions to and from fp32. The 16-bit types are for storage only:
// arithmetic is always in fp32.
#pragma once

#include "kernels/portable/vector.h"

namespace opkiln {

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// widen() converts to fp32, which is exact.
OPKILN_DEVICE float widen(float x) { return x; }
OPKILN_DEVICE float widen(Half x) { return vendor::widen_fp16(x.bits); }
OPKILN_DEVICE float widen(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }

// Returns the top half of `rounded`, or a NaN if `x` is one: rounding could have carried a NaN's
// payload all the way into the sign, and left a zero. Setting every bit costs a CPU's vector unit
// less than a select would.
OPKILN_DEVICE BFloat16 truncate_keeping_nan(float x, uint32_t rounded) {
  return {static_cast<uint16_t>((rounded | (0u - (x != x))) >> 16)};
}

// Converts fp32 to T, rounding to nearest with ties to even.
template <typename T>
OPKILN_DEVICE T round_to(float x);

template <>
OPKILN_DEVICE float round_to(float x) {
  return x;
}

template <>
OPKILN_DEVICE Half round_to(float x) {
  return {vendor::round_to_fp16(x)};
}

template <>
OPKILN_DEVICE BFloat16 round_to(float x) {
#if OPKILN_HAS_BF16_ROUNDING
  return {vendor::round_to_bf16(x)};
#else
  // Just under half a unit, plus the last kept bit, carries exactly when rounding goes up.
  const uint32_t bits = bit_cast<uint32_t>(x);
  return truncate_keeping_nan(x, bits + 0x7fff + ((bits >> 16) & 1));
#endif
}

template <typename T, uint32_t kWidth>
OPKILN_DEVICE Vector<T, kWidth> round_to(const Vector<float, kWidth>& x) {
#if defined(OPKILN_ROUNDS_PAIRS)
  if constexpr (sizeof(T) == 2 && kWidth % 2 == 0) {
    Vector<uint32_t, kWidth / 2> pairs;
#pragma unroll
    for (uint32_t i = 0; i < kWidth / 2; ++i) {
      const float low = x.elements[2 * i], high = x.elements[2 * i + 1];
      pairs.elements[i] = kIsSame<T, Half> ? vendor::round_pair_to_fp16(low, high)
                                           : vendor::round_pair_to_bf16(low, high);
    }
    return bit_cast<Vector<T, kWidth>>(pairs);
  } else
#endif
  {
    Vector<T, kWidth> rounded;
#pragma unroll
    for (uint32_t i = 0; i < kWidth; ++i) rounded.elements[i] = round_to<T>(x.elements[i]);
    return rounded;
  }
}

template <typename T, uint32_t kWidth>
OPKILN_DEVICE Vector<float, kWidth> widen(const Vector<T, kWidth>& vector) {
  Vector<float, kWidth> wide;
  if constexpr (kIsSame<T, BFloat16> && kWidth % 2 == 0) {
    // The upper bf16 of a pair only needs a mask. Left to itself, nvcc would shift it down and up.
    const auto pairs = bit_cast<Vector<uint32_t, kWidth / 2>>(vector);
#pragma unroll
    for (uint32_t i = 0; i < kWidth / 2; ++i) {
      wide.elements[2 * i] = bit_cast<float>(pairs.elements[i] << 16);
      wide.elements[2 * i + 1] = bit_cast<float>(pairs.elements[i] & 0xffff0000);
    }
  } else {
#pragma unroll
    for (uint32_t i = 0; i < kWidth; ++i) wide.elements[i] = widen(vector.elements[i]);
  }
  return wide;
}

// Multiplies both 16-bit values in `pair` by 2^kExponent. The products must need no rounding.
template <typename T, uint32_t kExponent>
OPKILN_DEVICE uint32_t scale_pair(uint32_t pair) {
  if constexpr (kIsSame<T, Half>) {
    return vendor::multiply_fp16_pairs(pair, ((15 + kExponent) << 10) * 0x10001);
  } else {
#if defined(OPKILN_MULTIPLIES_BF16_PAIRS)
    return vendor::multiply_bf16_pairs(pair, ((127 + kExponent) << 7) * 0x10001);
#else
    const float factor = bit_cast<float>((127 + kExponent) << 23);
    const Vector<float, 2> wide = widen(bit_cast<Vector<T, 2>>(pair));
    return bit_cast<uint32_t>(wide.elements[0] * factor) >> 16 |
           bit_cast<uint32_t>(wide.elements[1] * factor);
#endif
  }
}

// Applies `function` elementwise to the vectors, whose elements it receives in fp32.
template <typename Function, uint32_t kWidth, typename... T>
OPKILN_DEVICE auto map(Function function, const Vector<T, kWidth>&... vectors) {
  Vector<decltype(function(widen(T{})...)), kWidth> results;
#pragma unroll
  for (uint32_t i = 0; i < kWidth; ++i) {
    results.elements[i] = function(widen(vectors).elements[i]...);
  }
  return results;
}

// Stochastic rounding to bf16: rounds away from zero with the probability that makes the expected
// value exact. `noise` is uniform below 2^16.
OPKILN_DEVICE BFloat16 round_stochastically(float x, uint32_t noise) {
  return truncate_keeping_nan(x, bit_cast<uint32_t>(x) + noise);
}

}  // namespace opkiln
