// Vectorized loads and stores of global memory, up to 16 bytes in one instruction.
#pragma once

#include "kernels/portable/target.h"

namespace opkiln {

// The most bytes that a lane moves in one instruction, on both vendors.
constexpr uint32_t kWidestAccess = 16;

// kWidth contiguous elements. In memory they must be aligned to their whole size, or to 16 bytes if
// that is less.
template <typename T, uint32_t kWidth>
struct Vector {
  T elements[kWidth];

  OPKILN_DEVICE T& operator[](uint32_t i) { return elements[i]; }
  OPKILN_DEVICE const T& operator[](uint32_t i) const { return elements[i]; }
};

namespace detail {

// The machine word of kBytes. Moved as such a word, a vector takes one instruction whatever the
// optimizer makes of its elements.
template <uint32_t kBytes>
struct Word;
template <>
struct Word<1> {
  using Type = uint8_t;
};
template <>
struct Word<2> {
  using Type = uint16_t;
};
template <>
struct Word<4> {
  using Type = uint32_t;
};
template <>
struct Word<8> {
  using Type = uint64_t;
};
template <>
struct Word<16> {
  using Type = vendor::Word128;
};

}  // namespace detail

// An optimization barrier: returns `value`, but hides from the compiler where it came from, so that
// it cannot hoist or reuse what follows from it. It costs no instruction.
template <typename T>
OPKILN_DEVICE T opaque(const T& value) {
  auto words = bit_cast<Vector<uint32_t, sizeof(T) / 4>>(value);
#pragma unroll
  for (uint32_t& word : words.elements) vendor::forget_origin(word);
  return bit_cast<T>(words);
}

template <uint32_t kWidth, typename T>
OPKILN_DEVICE Vector<T, kWidth> load(const T* address) {
  if constexpr (sizeof(T) * kWidth > kWidestAccess) {
    const Vector<T, kWidth / 2> halves[] = {load<kWidth / 2>(address),
                                            load<kWidth / 2>(address + kWidth / 2)};
    return bit_cast<Vector<T, kWidth>>(halves);
  } else {
    using Word = typename detail::Word<sizeof(T) * kWidth>::Type;
    return bit_cast<Vector<T, kWidth>>(vendor::load_word<Word>(address));
  }
}

template <typename T>
OPKILN_DEVICE T load(const T* address) {
  return load<1>(address).elements[0];
}

template <typename T, uint32_t kWidth>
OPKILN_DEVICE void store(T* address, const Vector<T, kWidth>& vector) {
  if constexpr (sizeof(T) * kWidth > kWidestAccess) {
    const auto halves = bit_cast<Vector<Vector<T, kWidth / 2>, 2>>(vector);
    store(address, halves.elements[0]);
    store(address + kWidth / 2, halves.elements[1]);
  } else {
    using Word = typename detail::Word<sizeof(T) * kWidth>::Type;
    vendor::store_word(address, bit_cast<Word>(vector));
  }
}

template <typename T>
OPKILN_DEVICE void store(T* address, T value) {
  store(address, Vector<T, 1>{value});
}

}  // namespace opkiln
