// LAMB's hyperparameters. Python fills them in by field name.
#pragma once

#include "kernels/adam/options.h"

namespace opkiln {

struct LambOptions {
  MomentOptions moments;
  float eps_inside_root;  // One of these two is zero.
  float eps_outside_root;
  float weight_decay;
  float min_ratio;
  float max_ratio;
};

}  // namespace opkiln
