// The arguments of the kernels in fp6.cu.
#pragma once

#include <stdint.h>

namespace opkiln::fp6 {

// The same planes of every panel, in row-major order of the panels.
struct Planes {
  const uint32_t* words;
  uint32_t stride;  // The words from one panel to the next.
};

// A weight matrix of FP6 (E3M2) codes, with a row and a scale for each output channel. packing.h
// reads the codes.
struct Weights {
  // A panel's codes are in three planes. DeepSpeed keeps two tensors for each matrix, so the first
  // plane may lie apart from the others.
  Planes first, others;
  const void* scales;
  uint32_t has_fp16_scales;  // They are fp32 otherwise.
  uint32_t channels;         // The number of output features.
  uint32_t features;         // The number of input features, rounded up to a multiple of 8.
};

struct Fp6Linear {
  Weights weights;
  const void* input;      // [tokens, features]
  uint32_t input_stride;  // The elements from one token's row to the next, fewer than 2^27.
  uint32_t tokens;
  uint32_t row_bits;  // A block takes 2^row_bits rows of panels.
  const void* bias;   // [channels], or null.
  void* output;       // [tokens, channels]
};

// The arguments with which the whole matrix is dequantized.
struct Fp6Decode {
  Weights weights;
  void* output;  // [channels, features]
};

}  // namespace opkiln::fp6
