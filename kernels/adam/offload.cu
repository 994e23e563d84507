// The Adam kernels that only optimizer offload needs, and that are built only for the CPU: a step
// that also writes a copy of the parameter, a rollback that inverts a step, and Reflow's two passes
// and its sum of gradients. rule.h has the formulas, and kernels/multi_tensor/elementwise.h divides
// the work.
#include "kernels/adam/rule.h"
#include "kernels/multi_tensor/elementwise.h"
#include "kernels/multi_tensor/preview.h"

namespace opkiln {

// Undoes the step that had the same number, options and gradient, up to rounding.
struct AdamRollback : AdamRule<false> {
  using AdamRule::AdamRule;

  OPKILN_DEVICE void update(Element& x) const {
    float& first = x.state[kExpAvg];
    float& second = x.state[kExpAvgSq];
    x.param =
        fma(correction_.step_size, direction(first, second), x.param) / (1.0f - lr_times_decay_);
    if (!is_finite(x.param)) x.param = 0.0f;  // DeepSpeed's answer to a step that overflowed.

    const MomentOptions& moments = options_.moments;
    const float grad = multi_tensor::with_decay(x.grad, options_.l2_decay, x.param);
    first = fma(-moments.one_minus_beta1, grad, first) / (1.0f - moments.one_minus_beta1);
    // Where the second moment was zero, rounding may leave it negative, and the next step takes its
    // square root.
    second = fma(-moments.one_minus_beta2 * grad, grad, second) / moments.beta2;
    second = max_keeping_nan(second, 0.0f);
  }
};

// Adds one micro-batch's gradient to the sum of the earlier ones, which is in the parameter's
// place.
struct Accumulate : multi_tensor::Rule<0> {
  struct Options {};

  OPKILN_DEVICE Accumulate(const Options&, const multi_tensor::StepContext&) {}
  OPKILN_DEVICE void update(Element& x) const { x.param += x.grad; }
};

OPKILN_RULE_KERNEL(adam_rollback_float32, AdamRollback, Format<float>)
OPKILN_RULE_KERNEL(adam_rollback_bfloat16, AdamRollback, Format<BFloat16>)
OPKILN_RULE_KERNEL(adam_rollback_float32_state_bfloat16, AdamRollback, Format<float, BFloat16>)
OPKILN_RULE_KERNEL(adam_rollback_float16_state_float32, AdamRollback, Format<Half, float>)
OPKILN_RULE_KERNEL(adam_rollback_bfloat16_state_float32, AdamRollback, Format<BFloat16, float>)
OPKILN_RULE_KERNEL(adam_float32_copy_bfloat16, AdamRule<false>, WithCopy<BFloat16>)
OPKILN_RULE_KERNEL(adam_float32_copy_float32, AdamRule<false>, WithCopy<float>)

OPKILN_PREVIEWED_KERNELS(adam, AdamRule<false>, float16, Half)
OPKILN_PREVIEWED_KERNELS(adam, AdamRule<false>, bfloat16, BFloat16)
OPKILN_RULE_KERNEL(accumulate_float16, Accumulate, Format<Half>)
OPKILN_RULE_KERNEL(accumulate_bfloat16, Accumulate, Format<BFloat16>)

}  // namespace opkiln
