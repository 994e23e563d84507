#pragma once

#include "kernels/rows/arguments.h"

namespace opkiln {

struct Softmax {
  rows::Grid grid;
  rows::Operand input, output;
};

struct SoftmaxBackward {
  rows::Grid grid;
  rows::Operand output, output_grad, input_grad;
};

}  // namespace opkiln
