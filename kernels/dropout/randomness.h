// The arguments that every kernel with dropout takes.
#pragma once

#include <stdint.h>

namespace opkiln {

struct Randomness {
  // Two random words, which decide the mask. They are in device memory, so that a replayed graph
  // can draw new ones. If this is null, `threshold` must be zero.
  const uint32_t* key;
  uint32_t threshold;  // An element is dropped if its hash is less than this.
  float scale;         // What the other elements are multiplied by.
};

}  // namespace opkiln
