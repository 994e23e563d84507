// Adam's hyperparameters. Python fills them in by field name.
#pragma once

#include <stdint.h>

namespace opkiln {

// Python works out 1 - beta and log(beta) in double precision: from a beta2 of 0.999 rounded to
// fp32, both would be wrong in the fifth digit.
struct MomentOptions {
  float beta2;
  float one_minus_beta1;
  float one_minus_beta2;
  float log_beta1;  // Minus infinity turns bias correction off.
  float log_beta2;
};

struct AdamOptions {
  MomentOptions moments;
  float eps;
  float l2_decay;         // Adam's weight decay, which is added to the gradient.
  float decoupled_decay;  // AdamW's weight decay, which is taken off the parameter.
};

}  // namespace opkiln
