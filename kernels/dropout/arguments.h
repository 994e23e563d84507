// The arguments of the kernels in dropout.cu.
#pragma once

#include "kernels/dropout/randomness.h"
#include "kernels/rows/arguments.h"

namespace opkiln {

struct Dropout {
  rows::Grid grid;
  rows::Operand input, residual, output;  // Only `dropout_add` reads `residual`.
  rows::PerColumn bias;                   // It may be absent.
  Randomness randomness;
};

}  // namespace opkiln
