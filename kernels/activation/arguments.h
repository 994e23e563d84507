#pragma once

#include "kernels/rows/arguments.h"

namespace opkiln {

enum : uint32_t { kIdentity, kRelu, kSilu, kGelu, kGeluTanh };

// output = function(input + bias) * up. There is a bias or there is `up`, never both.
struct Activation {
  rows::Grid grid;
  rows::Operand input, up, output;
  rows::Operand bias;
  uint32_t function;
};

struct ActivationBackward {
  rows::Grid grid;
  rows::Operand input, up, output_grad, input_grad, up_grad;
  rows::Operand bias;
  uint32_t function;
};

// output = (input + bias) + (other + other_bias).
struct BiasedSum {
  rows::Grid grid;
  rows::Operand input, other, output;
  rows::Operand bias, other_bias;
};

}  // namespace opkiln
