// Gives Python the layout of the decode kernel's argument struct.
#include "kernels/decode/arguments.h"

#include "kernels/runtime/struct_layout.h"

namespace opkiln {

OPKILN_SHARE_WITH_PYTHON(Decode);

}  // namespace opkiln
