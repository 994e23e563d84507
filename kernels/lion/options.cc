// Gives Python the layout of Lion's options.
#include "kernels/lion/options.h"

#include "kernels/runtime/struct_layout.h"

namespace opkiln {

OPKILN_SHARE_WITH_PYTHON(LionOptions);

}  // namespace opkiln
