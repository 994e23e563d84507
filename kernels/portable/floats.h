// The 16-bit types. They only store: arithmetic is always in fp32.
#pragma once

#include "kernels/portable/target.h"

namespace opkiln {

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

OPKILN_DEVICE float widen(float x) { return x; }
OPKILN_DEVICE float widen(Half x) { return vendor::widen_fp16(x.bits); }
OPKILN_DEVICE float widen(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }

// Returns the top half of `rounded`. A NaN's payload could have carried all the way into the sign,
// and left a zero. Setting every bit costs a CPU's vectors less than choosing would.
OPKILN_DEVICE BFloat16 truncate_keeping_nan(float x, uint32_t rounded) {
  return {static_cast<uint16_t>((rounded | (0u - (x != x))) >> 16)};
}

// Rounds to nearest, ties to even.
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

// Rounds away from zero with the probability that makes the mean exact. `noise` is below 2^16.
OPKILN_DEVICE BFloat16 round_stochastically(float x, uint32_t noise) {
  return truncate_keeping_nan(x, bit_cast<uint32_t>(x) + noise);
}

}  // namespace opkiln
