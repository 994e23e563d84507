// The arguments of the kernels in cross_entropy.cu.
#pragma once

#include "kernels/rows/arguments.h"

namespace opkiln {

// What each row of logits is scored against.
struct Objective {
  const uint64_t* targets;      // A class for each row. It is null if there are `probabilities`.
  rows::Operand probabilities;  // It may be absent.
  const float* class_weights;   // Null stands for ones.
  uint64_t ignore_index;        // In two's complement, as the targets are.
  float label_smoothing, z_loss;
  float softcap;  // Zero stands for none.
};

// The gradient that arrives at a row's loss: grad * factor / divisor.
struct Upstream {
  rows::Operand grad;    // One number for each row. If it is absent, that is 1.
  const float* divisor;  // Null stands for 1.
  float factor;
};

// Each kernel reads the fields that it needs.
struct CrossEntropy {
  rows::Grid grid;
  rows::Operand logits, logits_grad;
  Objective objective;
  Upstream upstream;
  float* losses;
  float* counts;      // What each row adds to the divisor of the mean.
  float* statistics;  // Each row's `Scaling`. The forward pass writes it unless it is null.
};

// output = input * upstream, for a gradient that was worked out before its upstream was known.
struct Rescale {
  rows::Grid grid;
  rows::Operand input, output;
  Upstream upstream;
};

}  // namespace opkiln
