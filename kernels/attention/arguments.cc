// Gives Python the layouts of the attention kernels' argument structs.
#include "kernels/attention/arguments.h"

#include "kernels/runtime/struct_layout.h"

namespace opkiln::attention {

OPKILN_SHARE_WITH_PYTHON(Attention);
OPKILN_SHARE_WITH_PYTHON(ArrangeBias);
OPKILN_SHARE_WITH_PYTHON(ListVisits);

}  // namespace opkiln::attention
