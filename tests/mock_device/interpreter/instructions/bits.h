// Integer arithmetic that the vector and the scalar ALU share.
#pragma once

#include "tests/mock_device/interpreter/decoder/formula.h"

namespace opkiln::interpreter {

inline Flagged<u32> add_with_carry(u32 a, u32 b, bool carry = false) {
  const u64 sum = u64{a} + b + carry;
  return {u32(sum), sum >> 32 != 0};
}

inline Flagged<u32> subtract_with_borrow(u32 a, u32 b, bool borrow = false) {
  return {a - b - borrow, u64{b} + borrow > a};
}

// Returns `width` bits from `offset` on. A signed type extends the field's own sign.
template <typename T>
T bit_field(T a, u32 offset, u32 width) {
  if (width == 0) return 0;
  constexpr u32 kBits = 8 * sizeof(T);
  const u32 unused = width < kBits ? kBits - width : 0;
  return T(BitsOf<T>(a >> offset) << unused) >> unused;
}

// These give -1 for zero.
template <typename T>
u32 leading_zeros(T a) {
  return a ? std::countl_zero(a) : -1;
}

template <typename T>
u32 trailing_zeros(T a) {
  return a ? std::countr_zero(a) : -1;
}

// Counts the leading bits that equal the sign, and gives -1 if all do.
inline u32 leading_signs(i32 a) { return leading_zeros<u32>(a ^ a >> 31); }

}  // namespace opkiln::interpreter
