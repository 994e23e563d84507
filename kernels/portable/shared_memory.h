// Vectorized access to shared memory (LDS), and asynchronous copies into it from global memory.
#pragma once

#include "kernels/portable/vector.h"

namespace opkiln {

#if !OPKILN_ON_CPU
// dynamic_shared<Memory>() is the shared memory of a kernel that OPKILN_TUNED_KERNEL opens.
using vendor::dynamic_shared;
#endif

// Reads a vector from shared memory. The address must be aligned as load() needs it to be.
template <uint32_t kWidth, typename T>
OPKILN_DEVICE Vector<T, kWidth> load_shared(const T* address) {
  constexpr uint32_t kBytes = sizeof(T) * kWidth;
  using Word = typename detail::Word < kBytes<kWidestAccess ? kBytes : kWidestAccess>::Type;
  using Words = Vector<Word, kBytes / sizeof(Word)>;
  const Words words = *reinterpret_cast<const Words*>(address);
  return bit_cast<Vector<T, kWidth>>(words);
}

// Writes a vector of up to 16 bytes to shared memory, at an address that is aligned to its size.
template <typename T, uint32_t kWidth>
OPKILN_DEVICE void store_shared(T* address, const Vector<T, kWidth>& vector) {
  using Word = typename detail::Word<sizeof(T) * kWidth>::Type;
  *reinterpret_cast<Word*>(address) = bit_cast<Word>(vector);
}

// start_copy() copies 16 aligned bytes from global to shared memory, or writes zeros unless
// `is_present`. It is cp.async where the GPU has that, and a plain load and store elsewhere. The
// bytes are visible to this thread once it has called finish_copies(), and to the block's other
// threads after a barrier that follows that call.
#if OPKILN_HAS_ASYNC_COPY
using vendor::finish_copies;
using vendor::start_copy;
#else
OPKILN_DEVICE void start_copy(void* to, const void* from, bool is_present) {
  using Word = vendor::Word128;
  *static_cast<Word*>(to) = is_present ? vendor::load_word<Word>(from) : Word{};
}

OPKILN_DEVICE void finish_copies() {}
#endif

}  // namespace opkiln
