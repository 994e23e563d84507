// Gives Python the layout of the token kernel's argument struct.
#include "kernels/tokens/arguments.h"

#include "kernels/runtime/struct_layout.h"

namespace opkiln {

OPKILN_SHARE_WITH_PYTHON(TokenMove);

}  // namespace opkiln
