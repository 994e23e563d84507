// Gives Python the layout of Adagrad's options.
#include "kernels/adagrad/options.h"

#include "kernels/runtime/struct_layout.h"

namespace opkiln {

OPKILN_SHARE_WITH_PYTHON(AdagradOptions);

}  // namespace opkiln
