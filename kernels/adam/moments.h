// The moving averages of the gradient and of its square, and their bias correction. Adam and LAMB
// share them, and rule.h has the formulas.
#pragma once

#include "kernels/adam/options.h"
#include "kernels/multi_tensor/rule.h"

namespace opkiln {

enum Moment { kExpAvg, kExpAvgSq, kMaxExpAvgSq };

// The second moment is multiplied by beta2, and does not use moving_average(): in fp16 it can
// overflow, and must then stay infinite and not become NaN.
OPKILN_DEVICE void update_moments(const MomentOptions& options, float grad, float* moments) {
  moments[kExpAvg] = multi_tensor::moving_average(moments[kExpAvg], grad, options.one_minus_beta1);
  moments[kExpAvgSq] =
      fma(options.one_minus_beta2 * grad, grad, options.beta2 * moments[kExpAvgSq]);
}

struct BiasCorrection {
  // Each 1 - beta^step is taken as -expm1(step * log(beta)). The plain subtraction would cancel
  // away three digits in the first steps.
  OPKILN_DEVICE BiasCorrection(const MomentOptions& options, const multi_tensor::StepContext& step)
      : root_of_second(sqrt(-expm1(step.number * options.log_beta2))),
        step_size(step.lr * root_of_second / -expm1(step.number * options.log_beta1)) {}

  float root_of_second;  // sqrt(1 - beta2^step)
  float step_size;       // lr * root_of_second / (1 - beta1^step)
};

}  // namespace opkiln
