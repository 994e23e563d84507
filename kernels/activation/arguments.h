// The arguments of the kernels in activation.cu.
#pragma once

#include "kernels/rows/arguments.h"

namespace opkiln {

// The values of `function` in the structs below.
enum : uint32_t { kIdentity, kRelu, kSilu, kGelu, kGeluTanh };

// output = function(input + bias) * up. A call has `bias` or `up`, never both.
struct Activation {
  rows::Grid grid;
  rows::Operand input, up, output;
  rows::PerColumn bias;  // It may be absent.
  uint32_t function;
};

// The gradients of an Activation. `up` and `up_grad` are absent unless it was gated.
struct ActivationBackward {
  rows::Grid grid;
  rows::Operand input, up, output_grad, input_grad, up_grad;
  rows::PerColumn bias;
  uint32_t function;
};

// Both gradients of an Activation with a bias. The matrices have `row_count` rows; the grid has 1.
struct ActivationBackwardDown {
  rows::Grid grid;
  rows::Operand input, output_grad, input_grad;
  rows::PerColumn bias, bias_grad;
  uint32_t row_count, function;
};

// output = (input + bias) + (other + other_bias).
struct BiasedSum {
  rows::Grid grid;
  rows::Operand input, other, output;
  rows::PerColumn bias, other_bias;
  uint32_t rounds_terms;  // If set, each bracket is rounded to float16 before the sum.
};

}  // namespace opkiln
