// Float arithmetic as AMD's ISA documents define it, where that is not simply the host's.
#pragma once

#include <limits>

#include "tests/mock_device/interpreter/decoder/formula.h"

namespace opkiln::interpreter {

template <typename T>
struct Format {
  static constexpr uint32_t kFractionBits = sizeof(T) == 2 ? 10 : sizeof(T) == 4 ? 23 : 52;
  static constexpr BitsOf<T> kSign = u64{1} << (8 * sizeof(T) - 1);
  static constexpr BitsOf<T> kInfinity = (kSign - 1) >> kFractionBits << kFractionBits;
  static constexpr BitsOf<T> kQuiet = u64{1} << (kFractionBits - 1);
};

template <typename T>
BitsOf<T> magnitude(T x) {
  return bits_of(x) & ~Format<T>::kSign;
}

// The exponent is biased, so a subnormal's is 0.
template <typename T>
int exponent(T x) {
  return magnitude(x) >> Format<T>::kFractionBits;
}

template <typename T>
bool is_nan(T x) {
  return magnitude(x) > Format<T>::kInfinity;
}

template <typename T>
bool is_signaling(T x) {
  return is_nan(x) && !(bits_of(x) & Format<T>::kQuiet);
}

template <typename T>
T quieted(T x) {
  return is_nan(x) ? from_bits<T>(bits_of(x) | Format<T>::kQuiet) : x;
}

// A subnormal becomes a zero of the same sign.
template <typename T>
T flushed(T x) {
  return exponent(x) == 0 ? from_bits<T>(bits_of(x) & Format<T>::kSign) : x;
}

// gfx12's maximum and minimum prefer a number to any NaN, and put -0 below +0.
template <typename T>
T max_number(T a, T b) {
  if (is_nan(a) || is_nan(b)) return is_nan(b) ? quieted(a) : b;
  return a == b ? from_bits<T>(bits_of(a) & bits_of(b)) : a > b ? a : b;
}

template <typename T>
T min_number(T a, T b) {
  if (is_nan(a) || is_nan(b)) return is_nan(b) ? quieted(a) : b;
  return a == b ? from_bits<T>(bits_of(a) | bits_of(b)) : a < b ? a : b;
}

// Earlier generations prefer a signaling NaN to a number.
template <typename T>
T max_ieee(T a, T b) {
  return is_signaling(a) ? quieted(a) : is_signaling(b) ? quieted(b) : max_number(a, b);
}

template <typename T>
T min_ieee(T a, T b) {
  return is_signaling(a) ? quieted(a) : is_signaling(b) ? quieted(b) : min_number(a, b);
}

// IEEE's newer maximum and minimum prefer any NaN to a number.
template <typename T>
T maximum(T a, T b) {
  return is_nan(a) ? quieted(a) : is_nan(b) ? quieted(b) : max_number(a, b);
}

template <typename T>
T minimum(T a, T b) {
  return is_nan(a) ? quieted(a) : is_nan(b) ? quieted(b) : min_number(a, b);
}

// Returns which bit of v_cmp_class's mask stands for `x`.
template <typename T>
u32 class_of(T x) {
  if (is_nan(x)) return is_signaling(x) ? 0 : 1;
  const u32 size = (magnitude(x) > 0) + (exponent(x) > 0) + (magnitude(x) == Format<T>::kInfinity);
  return bits_of(x) & Format<T>::kSign ? 5 - size : 6 + size;
}

// Conversions to integers truncate and saturate, and turn a NaN into zero.
template <typename Integer>
Integer saturated(f64 x) {
  constexpr f64 kLeast = std::numeric_limits<Integer>::min();
  constexpr f64 kMost = std::numeric_limits<Integer>::max();
  return x != x ? 0 : Integer(x < kLeast ? kLeast : x > kMost ? kMost : x);
}

inline u32 rounded_to_bf16(f32 x) {
  return (is_nan(x) ? bits_of(quieted(x)) : bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1)) >> 16;
}

}  // namespace opkiln::interpreter
