// Gives Python the layout of LAMB's options.
#include "kernels/lamb/options.h"

#include "kernels/runtime/struct_layout.h"

namespace opkiln {

OPKILN_SHARE_WITH_PYTHON(LambOptions);

}  // namespace opkiln
