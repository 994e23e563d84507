// Filling and reading shared memory.
#pragma once

#include "kernels/portable/vector.h"

namespace opkiln {

// Like load(), with the same need for alignment.
template <uint32_t kWidth, typename T>
OPKILN_DEVICE Vector<T, kWidth> load_shared(const T* address) {
  constexpr uint32_t kBytes = sizeof(T) * kWidth;
  using Word = typename detail::Word < kBytes<kWidestAccess ? kBytes : kWidestAccess>::Type;
  using Words = Vector<Word, kBytes / sizeof(Word)>;
  const Words words = *reinterpret_cast<const Words*>(address);
  return bit_cast<Vector<T, kWidth>>(words);
}

// start_copy() takes 16 aligned bytes from global to shared memory, or zeros unless `is_present`.
// They are there once this thread has called finish_copies(), and for the others after a barrier.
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
