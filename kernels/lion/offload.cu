// Reflow's two passes of Lion, which are built only for the CPU. rule.h has the formulas.
#include "kernels/lion/rule.h"
#include "kernels/multi_tensor/preview.h"

namespace opkiln {

OPKILN_PREVIEWED_KERNELS(lion, LionRule, float16, Half)
OPKILN_PREVIEWED_KERNELS(lion, LionRule, bfloat16, BFloat16)

}  // namespace opkiln
