// fp32 math. Denormals are kept, and a multiply is fused with an add only by calling fma().
#pragma once

#include "kernels/portable/target.h"

namespace opkiln {

// fma and sqrt are correctly rounded, as `/` is, and so give the same bits on every target.
using vendor::fma;
using vendor::sqrt;

// expm1 is exp(x) - 1 without the cancellation near zero. Its last bit differs between vendors.
using vendor::expm1;

// exp2 and quick_reciprocal use the hardware's approximate instructions. They are off by up to 2
// ulp, and so differ between vendors. The reciprocal's argument and result must both be normal.
using vendor::exp2;
using vendor::quick_reciprocal;

// quick_exp2 flushes denormal results to zero, which saves three of exp2's instructions.
using vendor::quick_exp2;

// quick_log2 is approximate too, and its argument must not be denormal.
using vendor::quick_log2;

// Given a NaN and a number, max and min return the number.
using vendor::max;
using vendor::min;

using vendor::floor;

// max_of_halves takes the maximum of each 16-bit half of two words, as unsigned integers.
using vendor::max_of_halves;

constexpr float kInfinity = __builtin_huge_valf();
constexpr float kLargest = 3.40282347e38f;
constexpr float kNan = __builtin_nanf("");
constexpr float kLog2E = 1.44269504f;

OPKILN_DEVICE float abs(float x) { return __builtin_fabsf(x); }
OPKILN_DEVICE float clamp(float x, float low, float high) { return min(max(x, low), high); }
OPKILN_DEVICE bool is_finite(float x) { return abs(x) < kInfinity; }

OPKILN_DEVICE float max_keeping_nan(float a, float b) { return a > b || a != a ? a : b; }

}  // namespace opkiln
