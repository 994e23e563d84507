// Gives Python the layouts of the FP6 kernels' argument structs.
#include "kernels/fp6/arguments.h"

#include "kernels/runtime/struct_layout.h"

namespace opkiln::fp6 {

OPKILN_SHARE_WITH_PYTHON(Fp6Linear);
OPKILN_SHARE_WITH_PYTHON(Fp6Decode);

}  // namespace opkiln::fp6
