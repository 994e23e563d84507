// Adagrad's hyperparameters. Python fills them in by field name.
#pragma once

namespace opkiln {

struct AdagradOptions {
  float lr_decay;
  float eps;
  float weight_decay;
};

}  // namespace opkiln
