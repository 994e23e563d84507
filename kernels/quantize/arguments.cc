// Gives Python the layouts of the quantizers' argument structs.
#include "kernels/quantize/arguments.h"

#include "kernels/runtime/struct_layout.h"

namespace opkiln {

OPKILN_SHARE_WITH_PYTHON(IntegerEncoding);
OPKILN_SHARE_WITH_PYTHON(IntegerDecoding);
OPKILN_SHARE_WITH_PYTHON(UnsignedDecoding);
OPKILN_SHARE_WITH_PYTHON(FloatEncoding);
OPKILN_SHARE_WITH_PYTHON(FloatDecoding);
OPKILN_SHARE_WITH_PYTHON(FakeQuantization);

}  // namespace opkiln
