// LAMB, as two multi-tensor rules. kernels/multi_tensor/elementwise.h divides the work. With Adam's
// moments m and v, and its bias-corrected step size:
//
//   direction = m / (sqrt(v + eps_inside_root) + eps_outside_root) + weight_decay * param
//   ratio = clamp(norm(param) / norm(direction), min_ratio, max_ratio)
//   param -= step_size * ratio * direction
//
// The trust ratio needs norms over the whole parameter, so a step takes two passes. lamb_moments
// updates the moments and sums the squares. lamb_apply works the direction out again, because
// storing it would take a temporary as large as the model.
#include "kernels/adam/moments.h"
#include "kernels/lamb/options.h"
#include "kernels/multi_tensor/elementwise.h"

namespace opkiln {

class LambPass : public multi_tensor::Rule<2> {
 public:
  using Options = LambOptions;

 protected:
  enum { kParamSquares, kDirectionSquares };

  OPKILN_DEVICE explicit LambPass(const Options& options) : options_(options) {}

  OPKILN_DEVICE float direction(const Element& x) const {
    const float root = sqrt(x.state[kExpAvgSq] + options_.eps_inside_root);
    const float scaled = x.state[kExpAvg] / (root + options_.eps_outside_root);
    return multi_tensor::with_decay(scaled, options_.weight_decay, x.param);
  }

  Options options_;
};

struct LambMoments : LambPass {
  static constexpr uint32_t kWrites = multi_tensor::kState;
  static constexpr uint32_t kSums = 2;

  OPKILN_DEVICE LambMoments(const Options& options, const multi_tensor::StepContext&)
      : LambPass(options) {}

  OPKILN_DEVICE void update(Element& x) const { update_moments(options_.moments, x.grad, x.state); }

  OPKILN_DEVICE void measure(const Element& x, float* sums) const {
    const float along = direction(x);
    sums[kParamSquares] = fma(x.param, x.param, sums[kParamSquares]);
    sums[kDirectionSquares] = fma(along, along, sums[kDirectionSquares]);
  }
};

class LambApply : public LambPass {
 public:
  static constexpr uint32_t kReads = multi_tensor::kParam | multi_tensor::kState;
  static constexpr uint32_t kWrites = multi_tensor::kParam;

  OPKILN_DEVICE LambApply(const Options& options, const multi_tensor::StepContext& step)
      : LambPass(options) {
    const float ratio = trust_ratio(load(&step.totals->sums[kParamSquares]),
                                    load(&step.totals->sums[kDirectionSquares]));
    if (step.is_first_element) store(&step.totals->result, ratio);
    step_size_ = BiasCorrection(options.moments, step).step_size * ratio;
  }

  OPKILN_DEVICE void update(Element& x) const { x.param = fma(-step_size_, direction(x), x.param); }

 private:
  OPKILN_DEVICE float trust_ratio(float param_squares, float direction_squares) const {
    if (param_squares == 0.0f || direction_squares == 0.0f) return 1.0f;
    const float ratio = sqrt(param_squares / direction_squares);
    if (ratio > options_.max_ratio) return options_.max_ratio;
    return ratio < options_.min_ratio ? options_.min_ratio : ratio;
  }

  float step_size_;
};

OPKILN_RULE_KERNELS(lamb_moments, LambMoments)
OPKILN_RULE_KERNEL(lamb_moments_float32_grad_float16, LambMoments, WithGrad<Half>)
OPKILN_RULE_KERNEL(lamb_moments_float32_grad_bfloat16, LambMoments, WithGrad<BFloat16>)

OPKILN_RULE_KERNELS(lamb_apply, LambApply)
OPKILN_RULE_KERNEL(lamb_apply_float32_copy_float16, LambApply, WithCopy<Half>)
OPKILN_RULE_KERNEL(lamb_apply_float32_copy_bfloat16, LambApply, WithCopy<BFloat16>)

}  // namespace opkiln
