// Adam and AdamW, and the moments that LAMB shares with them.
#pragma once

#include "kernels/adam/options.h"
#include "kernels/multi_tensor/rule.h"

namespace opkiln {

enum Moment { kExpAvg, kExpAvgSq, kMaxExpAvgSq };

// The second moment multiplies by its beta: in fp16 it can overflow, and must then stay infinite.
OPKILN_DEVICE void update_moments(const MomentOptions& options, float grad, float* moments) {
  moments[kExpAvg] = multi_tensor::moving_average(moments[kExpAvg], grad, options.one_minus_beta1);
  moments[kExpAvgSq] =
      fma(options.one_minus_beta2 * grad, grad, options.beta2 * moments[kExpAvgSq]);
}

struct BiasCorrection {
  // 1 - beta^step. Taken literally it cancels away three digits in the first steps.
  OPKILN_DEVICE BiasCorrection(const MomentOptions& options, const multi_tensor::StepContext& step)
      : root_of_second(sqrt(-expm1(step.number * options.log_beta2))),
        step_size(step.lr * root_of_second / -expm1(step.number * options.log_beta1)) {}

  float root_of_second;
  float step_size;
};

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
