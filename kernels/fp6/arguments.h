// The arguments of the kernels in fp6.cu.
#pragma once

#include <stdint.h>

namespace opkiln::fp6 {

// A weight matrix of FP6 (E3M2) codes, with a row and a scale for each output channel. packing.h
// reads the codes.
struct Weights {
  const uint32_t* codes;
  const float* scales;
  uint32_t channels;  // The number of output features.
  uint32_t features;  // The number of input features, rounded up to a multiple of 8.
};

struct Fp6Linear {
  Weights weights;
  void* input;            // [tokens, features]
  uint64_t input_stride;  // The elements from one token's row to the next.
  uint32_t tokens;
  const void* bias;  // [channels], or null.
  void* output;      // [tokens, channels]
};

// The arguments with which the whole matrix is dequantized.
struct Fp6Decode {
  Weights weights;
  void* output;  // [channels, features]
};

}  // namespace opkiln::fp6
