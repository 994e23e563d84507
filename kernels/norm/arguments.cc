// Gives Python the layouts of the norm kernels' argument structs.
#include "kernels/norm/arguments.h"

#include "kernels/runtime/struct_layout.h"

namespace opkiln {

OPKILN_SHARE_WITH_PYTHON(Norm);
OPKILN_SHARE_WITH_PYTHON(NormBackward);

}  // namespace opkiln
