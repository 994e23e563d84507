#pragma once

#include "kernels/rows/arguments.h"

namespace opkiln {

struct Norm {
  rows::Grid grid;
  rows::Operand input, residual, output, sum;  // sum = input + residual, if that is wanted.
  rows::Operand weight, bias;
  float* statistics;  // For each row, its mean and 1 / its deviation. May be null.
  float eps;
  float inverse_width;
  uint32_t is_centered;  // LayerNorm is, and RMSNorm is not.
};

struct NormBackward {
  rows::Grid grid;
  rows::Operand input, output_grad, sum_grad, input_grad;  // `input` is what was normalized.
  rows::Operand weight, weight_totals, bias_totals;        // Totals have a row for each group.
  const float* statistics;
  float inverse_width;
};

}  // namespace opkiln
