// The fused kernels of Adam and AdamW, without and with AMSGrad. rule.h has the formulas, and
// kernels/multi_tensor/elementwise.h divides the work.
#include "kernels/adam/rule.h"
#include "kernels/multi_tensor/elementwise.h"

namespace opkiln {

OPKILN_RULE_KERNELS(adam, AdamRule<false>)
OPKILN_RULE_KERNELS(amsgrad, AdamRule<true>)

}  // namespace opkiln
