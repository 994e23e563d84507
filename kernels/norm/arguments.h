// The arguments of the kernels in norm.cu.
#pragma once

#include "kernels/rows/arguments.h"

namespace opkiln {

// How a norm reads its weight.
struct Weights {
  uint32_t heads;  // The weight has this many rows, which the input's rows take in turn.
  float offset;    // It is added to each weight, as Gemma adds 1.
};

struct Norm {
  rows::Grid grid;
  // Only `norm_of_sum` reads `residual`. If `sum` is present, it receives input + residual.
  rows::Operand input, residual, output, sum;
  rows::PerColumn weight, bias;  // Each may be absent.
  // Unless null, this receives each row's mean and 1 / sqrt(variance + eps) for the backward pass.
  float* statistics;
  Weights weights;
  float eps;
  float inverse_width;   // 1 / grid.width.
  uint32_t is_centered;  // The mean is subtracted in LayerNorm, and not in RMSNorm.
};

struct NormBackward {
  rows::Grid grid;
  // `input` is what was normalized: with a residual, that is the sum. `sum_grad` is the gradient of
  // that sum, if any, and is added to `input_grad`.
  rows::Operand input, output_grad, sum_grad, input_grad;
  rows::PerColumn weight;  // It may be absent.
  // The totals receive partial gradients of the weight and the bias in fp32, one row for each row
  // group, which column_sums then adds up. A lone group of a resident kernel may write the finished
  // gradients in the input's dtype. Each may be absent.
  rows::Operand weight_totals, bias_totals;
  Weights weights;          // With several heads, they divide the number of row groups.
  const float* statistics;  // What the forward pass stored.
  float inverse_width;      // 1 / grid.width.
};

}  // namespace opkiln
