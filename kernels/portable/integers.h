// Arithmetic on indices and counts. `min` and `max` in math.h are for floats.
#pragma once

#include "kernels/portable/target.h"

namespace opkiln {

template <typename T>
OPKILN_DEVICE T smaller(T a, T b) {
  return a < b ? a : b;
}

template <typename T>
OPKILN_DEVICE T larger(T a, T b) {
  return a > b ? a : b;
}

OPKILN_DEVICE uint32_t ceil_div(uint32_t a, uint32_t b) { return (a + b - 1) / b; }

}  // namespace opkiln
