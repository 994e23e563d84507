// The kernels of group-wise quantization: to int4 and int8 (integers.h), to FP4, FP6, FP8 and FP12
// (small_floats.h), and fake quantization (fake.h). Those headers have the formulas.
//
// All are row kernels (kernels/rows/row.h) in which a row is one quantization group, and a thread
// takes packets of eight values. fp32 has no resident kernels, because such a packet would take two
// accesses.
#include "kernels/quantize/fake.h"
#include "kernels/quantize/integers.h"
#include "kernels/quantize/small_floats.h"

namespace opkiln {

using Encoder = rows::Reducing<1024, 4>;
using Decoder = rows::Mapping<2>;

#define INTEGER_KERNELS(bits)                                                                  \
  OPKILN_16_BIT_ROW_KERNELS(encode_int##bits, Encoder, IntegerEncoding, encode_integers<bits>) \
  OPKILN_16_BIT_ROW_KERNELS(decode_int##bits, Decoder, IntegerDecoding, decode_integers<bits>) \
  OPKILN_STREAMED_KERNEL(encode_int##bits##_feedback, Encoder, IntegerEncoding,                \
                         encode_with_feedback<bits>)                                           \
  OPKILN_STREAMED_KERNEL(add_int##bits, Decoder, IntegerDecoding, add_decoded<bits>)           \
  OPKILN_STREAMED_KERNEL(decode_uint##bits, Decoder, UnsignedDecoding, decode_unsigned<bits>)

#define FLOAT_KERNELS(bits)                                                               \
  OPKILN_16_BIT_ROW_KERNELS(encode_fp##bits, Encoder, FloatEncoding, encode_floats<bits>) \
  OPKILN_16_BIT_ROW_KERNELS(decode_fp##bits, Decoder, FloatDecoding, decode_floats<bits>)

INTEGER_KERNELS(4)
INTEGER_KERNELS(8)
FLOAT_KERNELS(4)
FLOAT_KERNELS(6)
FLOAT_KERNELS(8)
FLOAT_KERNELS(12)
OPKILN_STREAMED_KERNEL(fake_quantize, Encoder, FakeQuantization, fake_quantize)

}  // namespace opkiln
