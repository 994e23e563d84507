// Gives Python the layouts of the activation kernels' argument structs.
#include "kernels/activation/arguments.h"

#include "kernels/runtime/struct_layout.h"

namespace opkiln {

OPKILN_SHARE_WITH_PYTHON(Activation);
OPKILN_SHARE_WITH_PYTHON(ActivationBackward);
OPKILN_SHARE_WITH_PYTHON(BiasedSum);

}  // namespace opkiln
