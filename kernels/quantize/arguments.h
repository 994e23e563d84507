// The arguments of the kernels in quantize.cu.
//
// A quantization group, the values that share a scale, is one row of the grid. A group's codes are
// padded to a whole byte.
#pragma once

#include "kernels/rows/arguments.h"

namespace opkiln {

// Where the groups' codes and scales are stored.
struct Groups {
  uint8_t* codes;
  uint64_t code_stride;  // The bytes from one group's codes to the next's.
  // Each group has an fp32 scale, and then an fp32 offset if there is one. They may be unaligned.
  uint8_t* scales;
  uint64_t scale_stride;  // The bytes from one group's scale to the next's.
};

// The reordering of groups that ZeRO++ calls a swizzle. With a run of zero, no group moves.
// Otherwise:
//   from  (z * stages + y) * run + i
//   to    ((y * devices + z % devices) * nodes + z / devices) * run + i
struct Shuffle {
  uint32_t run, stages, nodes, devices;
};

struct IntegerEncoding {
  rows::Grid grid;
  // `error` is the buffer for error feedback (LoCo), with its groups in their shuffled order.
  rows::Operand input, error;
  Groups groups;
  Shuffle shuffle;
  float error_decay;    // The share of the old error that each step keeps.
  uint32_t has_offset;  // If set, quantization is asymmetric.
  // If set, reciprocals are approximate, to give the bytes of a kernel built with fast math.
  uint32_t divides_quickly;
};

struct IntegerDecoding {
  rows::Grid grid;
  rows::Operand output;
  Groups groups;
  uint32_t has_offset;
  // The add_int kernels sum this many quantized tensors, each of `grid.rows` groups.
  uint32_t parts;
};

// Dequantizes unsigned codes as value = code / scale + minimum, all in fp16.
struct UnsignedDecoding {
  rows::Grid grid;
  rows::Operand output;
  Groups groups;
  const void* minima;  // One fp16 for each group.
};

struct FloatFormat {
  uint32_t mantissa_bits;
  // If this is zero, the lowest exponent is like any other, and no code stands for zero.
  uint32_t has_subnormals;
  float largest;  // The value to which a group's largest magnitude is scaled.
};

struct FloatEncoding {
  rows::Grid grid;
  rows::Operand input;
  Groups groups;
  FloatFormat format;
  const uint64_t* seed;  // The seed for stochastic rounding, or null to round to nearest.
};

struct FloatDecoding {
  rows::Grid grid;
  rows::Operand output;
  Groups groups;
  FloatFormat format;
  const uint32_t* chosen_slices;  // If not null, the output has only these slices of the groups.
  uint32_t slices;                // The number of slices that are stored.
  uint32_t groups_in_slice;
};

// Rounds the values, in place, to those that an integer code could stand for.
struct FakeQuantization {
  rows::Grid grid;
  rows::Operand values;
  const uint64_t* seed;      // The seed for stochastic rounding, or null to round to nearest.
  float levels;              // 2 to the power of the number of bits.
  uint32_t has_offset;       // If set, quantization is asymmetric.
  uint32_t divides_quickly;  // If set, reciprocals are approximate.
};

}  // namespace opkiln
