#include "kernels/rows/arguments.h"

#include "kernels/runtime/struct_layout.h"

namespace opkiln::rows {

OPKILN_SHARE_WITH_PYTHON(ColumnSums);

}  // namespace opkiln::rows
