#pragma once

#include <stdint.h>

namespace opkiln::fp6 {

// A matrix of E3M2 codes, with a row and a scale for each channel. docs/ops.md gives the packing.
struct Weights {
  const uint32_t* codes;
  const float* scales;
  uint32_t channels;
  uint32_t features;  // Rounded up to a multiple of 8.
};

struct Fp6Linear {
  Weights weights;
  void* input;  // [tokens, features]
  uint64_t input_stride;
  uint32_t tokens;
  const void* bias;  // Or null.
  void* output;      // [tokens, channels]
};

struct Fp6Decode {
  Weights weights;
  void* output;  // [channels, features]
};

}  // namespace opkiln::fp6
