// Adam and AdamW as a multi-tensor rule. At step t:
//
//   g = grad + l2_decay * param
//   m = beta1 * m + (1 - beta1) * g
//   v = beta2 * v + (1 - beta2) * g^2
//   param = param * (1 - lr * decoupled_decay)
//           - lr * m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps)
//
// AMSGrad puts the largest v so far in the last line.
#pragma once

#include "kernels/adam/moments.h"
#include "kernels/adam/options.h"
#include "kernels/multi_tensor/rule.h"

namespace opkiln {

template <bool kAmsgrad>
class AdamRule : public multi_tensor::Rule<kAmsgrad ? 3 : 2> {
 public:
  using Options = AdamOptions;
  using Element = typename AdamRule::Rule::Element;

  // Scaling both sides of the quotient by the second correction leaves one division an element.
  OPKILN_DEVICE AdamRule(const Options& options, const multi_tensor::StepContext& step)
      : options_(options),
        correction_(options.moments, step),
        eps_(options.eps * correction_.root_of_second),
        lr_times_decay_(step.lr * options.decoupled_decay) {}

  OPKILN_DEVICE void update(Element& x) const {
    const float grad = multi_tensor::with_decay(x.grad, options_.l2_decay, x.param);
    update_moments(options_.moments, grad, x.state);
    float second_moment = x.state[kExpAvgSq];
    if constexpr (kAmsgrad) {
      second_moment = x.state[kMaxExpAvgSq] = max_keeping_nan(x.state[kMaxExpAvgSq], second_moment);
    }
    x.param = fma(-correction_.step_size, direction(x.state[kExpAvg], second_moment),
                  multi_tensor::with_decoupled_decay(x.param, lr_times_decay_));
  }

 protected:
  OPKILN_DEVICE float direction(float first_moment, float second_moment) const {
    return first_moment / (sqrt(second_moment) + eps_);
  }

  Options options_;
  BiasCorrection correction_;
  float eps_;
  float lr_times_decay_;
};

}  // namespace opkiln
