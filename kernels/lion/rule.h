// Lion as a multi-tensor rule.
//
//   param = param * (1 - lr * weight_decay) - lr * sign(beta1 * m + (1 - beta1) * grad)
//   m = beta2 * m + (1 - beta2) * grad
#pragma once

#include "kernels/lion/options.h"
#include "kernels/multi_tensor/rule.h"

namespace opkiln {

class LionRule : public multi_tensor::Rule<1> {
 public:
  using Options = LionOptions;

  OPKILN_DEVICE LionRule(const Options& options, const multi_tensor::StepContext& step)
      : options_(options), lr_(step.lr), lr_times_decay_(step.lr * options.weight_decay) {}

  OPKILN_DEVICE void update(Element& x) const {
    float& momentum = x.state[0];
    const float blend = multi_tensor::moving_average(momentum, x.grad, options_.one_minus_beta1);
    momentum = multi_tensor::moving_average(momentum, x.grad, options_.one_minus_beta2);
    // Zero stays zero, or an unused embedding row would drift. NaN stays NaN, and so gets noticed.
    const float sign = blend > 0.0f ? 1.0f : blend < 0.0f ? -1.0f : blend;
    x.param = fma(-lr_, sign, multi_tensor::with_decoupled_decay(x.param, lr_times_decay_));
  }

 private:
  Options options_;
  float lr_;
  float lr_times_decay_;
};

}  // namespace opkiln
