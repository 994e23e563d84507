// A counter-based source of random bits. It hashes a counter with a key, and so keeps no state.
#pragma once

#include "kernels/portable/target.h"

namespace opkiln {

constexpr uint32_t kGolden = 0x9e3779b9;  // 2^32 divided by the golden ratio.

// MurmurHash3's finalizer, with a key between its rounds so that no two keys share a sequence.
OPKILN_DEVICE uint32_t mix(uint32_t x, uint32_t key) {
  x = (x ^ x >> 16) * 0x85ebca6b;
  x = (x ^ x >> 13 ^ key) * 0xc2b2ae35;
  return x ^ x >> 16;
}

}  // namespace opkiln
