// A group of values is a row. Its codes are padded to a whole byte.
#pragma once

#include "kernels/rows/arguments.h"

namespace opkiln {

struct Groups {
  uint8_t* codes;
  uint64_t code_stride;  // In bytes, as is the next.
  uint8_t* scales;       // One float, then the offset if there is one. They may be unaligned.
  uint64_t scale_stride;
};

// Group (z * stages + y) * run + i goes to ((y * devices + z % devices) * nodes + z / devices) *
// run
// + i. With a run of zero, each stays where it is.
struct Shuffle {
  uint32_t run, stages, nodes, devices;
};

struct IntegerEncoding {
  rows::Grid grid;
  rows::Operand input, error;  // The error is fed back. Its groups are in their shuffled order.
  Groups groups;
  Shuffle shuffle;
  float error_decay;
  uint32_t has_offset;
  uint32_t divides_quickly;  // To give the bytes of a kernel that was built with fast math.
};

struct IntegerDecoding {
  rows::Grid grid;
  rows::Operand output;
  Groups groups;
  uint32_t has_offset;
  uint32_t parts;  // To add up, each of `grid.rows` groups.
};

// value = code / scale + minimum, all in fp16.
struct UnsignedDecoding {
  rows::Grid grid;
  rows::Operand output;
  Groups groups;
  const void* minima;
};

struct FloatFormat {
  uint32_t mantissa_bits;
  uint32_t has_subnormals;  // If not, the lowest exponent is like any other and nothing means zero.
  float largest;
};

struct FloatEncoding {
  rows::Grid grid;
  rows::Operand input;
  Groups groups;
  FloatFormat format;
  const uint64_t* seed;  // For stochastic rounding.
};

struct FloatDecoding {
  rows::Grid grid;
  rows::Operand output;
  Groups groups;
  FloatFormat format;
  const uint32_t* chosen_slices;  // If not null, the output has only these slices of the groups.
  uint32_t slices;
  uint32_t groups_in_slice;
};

// Rounds the values, in place, to those that an integer of so many bits could stand for.
struct FakeQuantization {
  rows::Grid grid;
  rows::Operand values;
  const uint64_t* seed;  // Null, to round to the nearest.
  float levels;
  uint32_t has_offset;
  uint32_t divides_quickly;
};

}  // namespace opkiln
