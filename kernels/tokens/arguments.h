#pragma once

#include "kernels/rows/arguments.h"

namespace opkiln {

// [batch, length, channels], with dense channels. Strides are in bytes.
struct Sequences {
  uint8_t* address;
  uint64_t batch_stride;
  uint64_t token_stride;
};

// Token i of a sequence in `chosen` is token positions[i] of that sequence in `all`.
struct TokenMove {
  rows::Grid grid;  // A row is a chosen token, and its width is in bytes.
  Sequences all, chosen;
  const uint32_t* positions;
  uint32_t length, chosen_length;
  uint32_t scatters;  // Copies into `all`, not out of it.
};

}  // namespace opkiln
