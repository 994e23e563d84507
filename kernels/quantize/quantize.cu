// The quantizers' kernels. fp32 is streamed, as a packet of eight would take two accesses.
#include "kernels/quantize/fake.h"
#include "kernels/quantize/integers.h"
#include "kernels/quantize/small_floats.h"

namespace opkiln {

using Encoder = rows::Reducing<1024, 4>;
using Decoder = rows::Mapping<2>;

#define INTEGER_KERNELS(bits)                                                                      \
  OPKILN_16_BIT_ROW_KERNELS(encode_int##bits, Encoder, IntegerEncoding, encode_integers<bits>)     \
  OPKILN_16_BIT_ROW_KERNELS(decode_int##bits, Decoder, IntegerDecoding, decode_integers<bits>)     \
  OPKILN_STREAMED_KERNEL(encode_int##bits##_feedback, IntegerEncoding, encode_with_feedback<bits>) \
  OPKILN_STREAMED_KERNEL(add_int##bits, IntegerDecoding, add_decoded<bits>)                        \
  OPKILN_STREAMED_KERNEL(decode_uint##bits, UnsignedDecoding, decode_unsigned<bits>)

#define FLOAT_KERNELS(bits)                                                               \
  OPKILN_16_BIT_ROW_KERNELS(encode_fp##bits, Encoder, FloatEncoding, encode_floats<bits>) \
  OPKILN_16_BIT_ROW_KERNELS(decode_fp##bits, Decoder, FloatDecoding, decode_floats<bits>)

INTEGER_KERNELS(4)
INTEGER_KERNELS(8)
FLOAT_KERNELS(4)
FLOAT_KERNELS(6)
FLOAT_KERNELS(8)
FLOAT_KERNELS(12)
OPKILN_STREAMED_KERNEL(fake_quantize, FakeQuantization, fake_quantize)

}  // namespace opkiln
