#include "kernels/softmax/arguments.h"

#include "kernels/runtime/struct_layout.h"

namespace opkiln {

OPKILN_SHARE_WITH_PYTHON(Softmax);
OPKILN_SHARE_WITH_PYTHON(SoftmaxBackward);

}  // namespace opkiln
