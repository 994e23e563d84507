// Gives Python the layouts of the softmax kernels' argument structs.
#include "kernels/softmax/arguments.h"

#include "kernels/runtime/struct_layout.h"

namespace opkiln {

OPKILN_SHARE_WITH_PYTHON(Softmax);
OPKILN_SHARE_WITH_PYTHON(SoftmaxBackward);

}  // namespace opkiln
