// Gives Python the layout of the column_sums kernel's argument struct.
#include "kernels/column_sums/arguments.h"

#include "kernels/runtime/struct_layout.h"

namespace opkiln {

OPKILN_SHARE_WITH_PYTHON(ColumnSums);

}  // namespace opkiln
