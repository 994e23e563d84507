// The fused kernels of Lion. rule.h has the formulas, and kernels/multi_tensor/elementwise.h
// divides the work.
#include "kernels/lion/rule.h"
#include "kernels/multi_tensor/elementwise.h"

namespace opkiln {

OPKILN_RULE_KERNELS(lion, LionRule)

}  // namespace opkiln
