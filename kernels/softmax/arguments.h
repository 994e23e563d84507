// The arguments of the kernels in softmax.cu.
#pragma once

#include "kernels/rows/arguments.h"

namespace opkiln {

struct Softmax {
  rows::Grid grid;
  rows::Operand input, output;
};

struct SoftmaxBackward {
  rows::Grid grid;
  rows::Operand output, output_grad, input_grad;  // `output` is the forward pass's result.
};

}  // namespace opkiln
