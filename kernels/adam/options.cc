// Gives Python the layout of Adam's options.
#include "kernels/adam/options.h"

#include "kernels/runtime/struct_layout.h"

namespace opkiln {

OPKILN_SHARE_WITH_PYTHON(AdamOptions);

}  // namespace opkiln
