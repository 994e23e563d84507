// fp32 math. Denormals are kept, and nothing is fused unless it says fma().
#pragma once

#include "kernels/portable/target.h"

namespace opkiln {

// These two are correctly rounded, as `/` is, and so give the same bits on every target.
using vendor::fma;
using vendor::sqrt;

// exp(x) - 1 without the cancellation near zero. Its last bit differs between vendors.
using vendor::expm1;

// One instruction each, off by up to two units in the last place, and so differing between vendors.
// The reciprocal's argument and result must both be normal.
using vendor::exp2;
using vendor::quick_reciprocal;

// exp2 spends three more instructions on results that are not normal. This makes them zero.
using vendor::quick_exp2;

// Of a NaN and a number, these give the number.
using vendor::max;
using vendor::min;

using vendor::floor;

// The larger of each 16-bit half, as unsigned integers.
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
