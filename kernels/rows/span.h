// Spans, which load and store packets in one row of an operand. `span(at)` loads the packet `at`,
// and `span.write(at, values)` stores it.
#pragma once

#include "kernels/portable/floats.h"
#include "kernels/rows/arguments.h"

namespace opkiln::rows {

template <typename Index>
OPKILN_DEVICE void* address_of(const Operand& operand, Index row) {
  return static_cast<char*>(operand.address) + row * operand.row_stride;
}

// The position of kWidth contiguous columns, which one thread loads or stores as a vector.
template <uint32_t kWidth>
struct Packet {
  uint64_t column;  // The first of the columns.
  uint32_t count;   // The columns that exist: kWidth, except at the end of a streamed row.
  uint32_t vector;  // Which of the thread's vectors this is, in a resident row.

  // Where the packet's results go, if each pair of columns gives one result.
  OPKILN_DEVICE Packet<kWidth / 2> halved() const { return {column / 2, count / 2, vector}; }
};

template <uint32_t kWidth>
using Floats = Vector<float, kWidth>;

// A row of dtype T whose packets are all whole and aligned, so that no access needs a check.
template <typename T>
class Span {
 public:
  OPKILN_DEVICE explicit Span(void* address) : elements_(static_cast<T*>(address)) {}

  template <uint32_t kWidth>
  OPKILN_DEVICE Vector<T, kWidth> operator()(Packet<kWidth> at) const {
    return load<kWidth>(elements_ + at.column);
  }

  // Loads the packet's bytes as 32-bit words.
  template <uint32_t kWidth>
  OPKILN_DEVICE auto words(Packet<kWidth> at) const {
    return load<kWidth * sizeof(T) / 4>(reinterpret_cast<const uint32_t*>(elements_ + at.column));
  }

  template <uint32_t kWidth>
  OPKILN_DEVICE void write(Packet<kWidth> at, const Vector<T, kWidth>& values) const {
    store(elements_ + at.column, values);
  }

  template <uint32_t kWidth>
    requires(!kIsSame<T, float>)
  OPKILN_DEVICE void write(Packet<kWidth> at, const Floats<kWidth>& values) const {
    write(at, rounded(values));
  }

  // Returns the values as this span would store them.
  template <uint32_t kWidth>
  OPKILN_DEVICE Vector<T, kWidth> rounded(const Floats<kWidth>& values) const {
    return round_to<T>(values);
  }

 private:
  T* elements_;
};

template <uint32_t kWidth, typename T>
OPKILN_DEVICE bool is_one_access(const T* first, Packet<kWidth> at) {
  constexpr uint32_t kBytes = sizeof(T) * kWidth;
  constexpr uint32_t kAlignment = kBytes < kWidestAccess ? kBytes : kWidestAccess;
  return at.count == kWidth && reinterpret_cast<uintptr_t>(first) % kAlignment == 0;
}

// Loads a packet at any alignment. Past the end of the row, it repeats the last element.
template <uint32_t kWidth, typename T>
OPKILN_DEVICE Vector<T, kWidth> load_anywhere(const T* row, Packet<kWidth> at) {
  const T* first = row + at.column;
  if (is_one_access(first, at)) return load<kWidth>(first);
  Vector<T, kWidth> values;
#pragma unroll
  for (uint32_t i = 0; i < kWidth; ++i) {
    values.elements[i] = load(first + (i < at.count ? i : at.count - 1));
  }
  return values;
}

template <uint32_t kWidth, typename T>
OPKILN_DEVICE void store_anywhere(T* row, Packet<kWidth> at, const Vector<T, kWidth>& values) {
  T* first = row + at.column;
  if (is_one_access(first, at)) return store(first, values);
#pragma unroll
  for (uint32_t i = 0; i < kWidth; ++i) {
    if (i < at.count) store(first + i, values.elements[i]);
  }
}

// A row of any dtype, alignment and length, read and written as fp32. Its branches on the dtype are
// uniform, so a warp does not diverge on them.
class AnySpan {
 public:
  OPKILN_DEVICE AnySpan(void* address, uint32_t dtype) : address_(address), dtype_(dtype) {}

  template <uint32_t kWidth>
  OPKILN_DEVICE Floats<kWidth> operator()(Packet<kWidth> at) const {
    if (dtype_ == kFloat32) return load_anywhere(static_cast<const float*>(address_), at);
    return widened(load_anywhere(static_cast<const Half*>(address_), at));
  }

  template <uint32_t kWidth>
  OPKILN_DEVICE void write(Packet<kWidth> at, const Floats<kWidth>& values) const {
    if (dtype_ == kFloat32) return store_anywhere(static_cast<float*>(address_), at, values);
    store_anywhere(static_cast<Half*>(address_), at, narrowed(values));
  }

  template <uint32_t kWidth>
  OPKILN_DEVICE Floats<kWidth> rounded(const Floats<kWidth>& values) const {
    return dtype_ == kFloat32 ? values : widened(narrowed(values));
  }

 private:
  // fp16 and bf16 are both moved as Half, and told apart only when they are converted.
  template <uint32_t kWidth>
  OPKILN_DEVICE Floats<kWidth> widened(const Vector<Half, kWidth>& bits) const {
    return dtype_ == kFloat16 ? widen(bits) : widen(bit_cast<Vector<BFloat16, kWidth>>(bits));
  }

  template <uint32_t kWidth>
  OPKILN_DEVICE Vector<Half, kWidth> narrowed(const Floats<kWidth>& values) const {
    if (dtype_ == kFloat16) return round_to<Half>(values);
    return bit_cast<Vector<Half, kWidth>>(round_to<BFloat16>(values));
  }

  void* address_;
  uint32_t dtype_;
};

}  // namespace opkiln::rows
