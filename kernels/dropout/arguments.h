// The arguments of the kernels in dropout.cu.
#pragma once

#include "kernels/rows/arguments.h"

namespace opkiln {

struct Dropout {
  rows::Grid grid;
  rows::Operand input, residual, output;  // Only `dropout_add` reads `residual`.
  rows::PerColumn bias;                   // It may be absent.
  // Two random words, which decide the mask. They are in device memory, so that a replayed graph
  // can draw new ones. If this is null, `threshold` must be zero.
  const uint32_t* key;
  uint32_t threshold;  // An element is dropped if its hash is less than this.
  float scale;         // What the other elements are multiplied by.
};

}  // namespace opkiln
