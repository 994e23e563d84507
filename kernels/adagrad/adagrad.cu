// Adagrad, as a multi-tensor rule. kernels/multi_tensor/elementwise.h divides the work.
//
//   g = grad + weight_decay * param
//   squares += g^2
//   param -= lr / (1 + (step - 1) * lr_decay) * g / (sqrt(squares) + eps)
#include "kernels/adagrad/options.h"
#include "kernels/multi_tensor/elementwise.h"

namespace opkiln {

class AdagradRule : public multi_tensor::Rule<1> {
 public:
  using Options = AdagradOptions;

  OPKILN_DEVICE AdagradRule(const Options& options, const multi_tensor::StepContext& step)
      : options_(options), lr_(step.lr / fma(step.number - 1.0f, options.lr_decay, 1.0f)) {}

  OPKILN_DEVICE void update(Element& x) const {
    float& squares = x.state[0];
    const float grad = multi_tensor::with_decay(x.grad, options_.weight_decay, x.param);
    squares = fma(grad, grad, squares);
    x.param = fma(-lr_, grad / (sqrt(squares) + options_.eps), x.param);
  }

 private:
  Options options_;
  float lr_;
};

OPKILN_RULE_KERNELS(adagrad, AdagradRule)

}  // namespace opkiln
