// Lion's hyperparameters. Python fills them in by field name.
#pragma once

namespace opkiln {

struct LionOptions {
  float one_minus_beta1;
  float one_minus_beta2;
  float weight_decay;
};

}  // namespace opkiln
