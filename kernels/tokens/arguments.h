// The arguments of the kernel in tokens.cu.
#pragma once

#include "kernels/rows/arguments.h"

namespace opkiln {

// A tensor of [batch, length, channels], with contiguous channels. Strides are in bytes.
struct Sequences {
  uint8_t* address;
  uint64_t batch_stride;
  uint64_t token_stride;
};

// Token i of a sequence in `chosen` is token positions[i] of that sequence in `all`.
struct TokenMove {
  rows::Grid grid;  // A row is a chosen token, and its width is in bytes.
  Sequences all, chosen;
  const uint32_t* positions;       // [batch, chosen_length], contiguous.
  uint32_t length, chosen_length;  // The tokens in a sequence of `all`, and of `chosen`.
  uint32_t scatters;               // If set, tokens are copied into `all`, and otherwise out of it.
};

}  // namespace opkiln
