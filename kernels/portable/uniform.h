// Values that a whole warp shares. AMD's GPUs keep those in scalar registers, and branch on them
// without masking lanes, but only where the compiler knows that the lanes agree. For GPUs alone.
#pragma once

#include "kernels/portable/lanes.h"
#include "kernels/portable/vector.h"

namespace opkiln {

// Tells the compiler that every lane has the same value.
template <typename T>
OPKILN_DEVICE T uniform(const T& value) {
  auto words = bit_cast<Vector<uint32_t, sizeof(T) / 4>>(value);
#pragma unroll
  for (uint32_t& word : words.elements) word = vendor::uniform(word);
  return bit_cast<T>(words);
}

// opaque_uniform(word) is opaque() for such a word. A condition that the compiler has hoisted out
// of a loop holds two scalar registers throughout, and one that it cannot hoist holds none.
using vendor::opaque_uniform;

// load_uniform(address) loads a word that this kernel never writes, through the scalar cache.
using vendor::load_uniform;

// reread(arguments) returns the kernel's own arguments, whose fields are then loaded anew. Without
// it, each field that is used twice holds one of a hundred scalar registers in between.
using vendor::reread;

OPKILN_DEVICE uint32_t uniform_wave_index() { return uniform(wave_index()); }

// Keeps a value of the whole block in shared memory (LDS), so that it takes no registers during a
// main loop. A barrier must come between park() and get().
template <typename T>
class Parked {
 public:
  OPKILN_DEVICE void park(const T& value) {
    if (thread_index() == 0) value_ = value;
  }

  OPKILN_DEVICE T get() const { return uniform(value_); }

 private:
  alignas(16) T value_;
};

}  // namespace opkiln
