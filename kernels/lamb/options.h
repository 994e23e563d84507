// LAMB's hyperparameters. Python fills them in by field name.
#pragma once

#include "kernels/adam/options.h"

namespace opkiln {

struct LambOptions {
  MomentOptions moments;
  float eps_inside_root;  // One of the two epsilons is zero.
  float eps_outside_root;
  float weight_decay;
  float min_ratio;  // The trust ratio is clamped to [min_ratio, max_ratio].
  float max_ratio;
};

}  // namespace opkiln
