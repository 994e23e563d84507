// The integer arithmetic of a plan. It takes a call's sizes to its grids and kernel arguments, and
// tests that the plan suits them. python/opkiln/_core/symbols.py records it.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>
#include <vector>

namespace opkiln::plans {

enum class Operation : uint8_t {
  kConstant,
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kRemainder,
  kShift,
  kAnd,
  kOr,
  kLess,
  kEqual,
  kMinimum,
  kMaximum,
  kBitLength,
  kRatio,      // Gives the bits of a float.
  kFloatLess,  // This and the next two take the bits of doubles.
  kFloatAtMost,
  kNarrow,   // Gives the bits of a float.
  kRequire,  // A guard: the left operand must be nonzero if the right one is, and otherwise zero.
  kFit,      // A guard: the left operand must be an unsigned number of as many bits as the right.
};

// The operands are registers, except that a constant's value is `left` itself.
struct Instruction {
  Operation operation;
  uint32_t result;
  int64_t left;
  uint32_t right;
};

// Division rounds down, as in Python.
inline int64_t floor_of(int64_t a, int64_t b) { return a / b - (a % b != 0 && (a < 0) != (b < 0)); }

inline double as_double(int64_t bits) { return std::bit_cast<double>(bits); }
inline int64_t float_bits(double x) { return std::bit_cast<uint32_t>(static_cast<float>(x)); }

inline bool shift(int64_t a, int64_t bits, int64_t& result) {
  if (bits < 0 || bits > 63) return (result = a) == 0 && bits > 0;
  return (result = a << bits) >> bits == a;
}

// Returns false if a guard fails, or if Python would not have got a 64-bit result.
inline bool evaluate(std::span<const Instruction> program, int64_t* registers) {
  using enum Operation;
  for (const Instruction& each : program) {
    int64_t& result = registers[each.result];
    if (each.operation == kConstant) {
      result = each.left;
      continue;
    }
    const int64_t a = registers[each.left], b = registers[each.right];
    const auto can_divide = [&] { return b != 0 && !(a == INT64_MIN && b == -1); };
    switch (each.operation) {
        // clang-format off
      case kAdd:       if (__builtin_add_overflow(a, b, &result)) return false; break;
      case kSubtract:  if (__builtin_sub_overflow(a, b, &result)) return false; break;
      case kMultiply:  if (__builtin_mul_overflow(a, b, &result)) return false; break;
      case kDivide:    if (!can_divide()) return false; result = floor_of(a, b); break;
      case kRemainder: if (!can_divide()) return false; result = a - floor_of(a, b) * b; break;
      case kShift:     if (!shift(a, b, result)) return false; break;
      case kAnd:       result = a & b; break;
      case kOr:        result = a | b; break;
      case kLess:      result = a < b; break;
      case kEqual:     result = a == b; break;
      case kMinimum:   result = std::min(a, b); break;
      case kMaximum:   result = std::max(a, b); break;
      case kBitLength: result = std::bit_width(a < 0 ? -uint64_t(a) : uint64_t(a)); break;
      case kRatio:     if (b == 0) return false; result = float_bits(double(a) / b); break;
      case kFloatLess: result = as_double(a) < as_double(b); break;
      case kFloatAtMost: result = as_double(a) <= as_double(b); break;
      case kNarrow:    result = float_bits(as_double(a)); break;
      case kRequire:   if ((a != 0) != (b != 0)) return false; break;
      case kFit:       if (a < 0 || std::bit_width(uint64_t(a)) > b) return false; break;
      case kConstant:  break;
        // clang-format on
    }
  }
  return true;
}

// A plan's whole program. Most calls have the sizes of the one before, and many have its addresses
// too, so it keeps the last registers and repeats only the part whose inputs have changed.
class Arithmetic {
 public:
  Arithmetic(std::vector<Instruction> of_sizes, std::vector<Instruction> of_addresses,
             uint32_t registers)
      : of_sizes_(std::move(of_sizes)), of_addresses_(std::move(of_addresses)), last_(registers) {}

  std::span<const int64_t> registers() const { return last_; }

  // The first registers get the sizes, and then the addresses. Returns whether every guard holds.
  bool update(std::span<const int64_t> sizes, std::span<const int64_t> addresses) {
    const bool are_sizes_new = store(sizes, 0), are_addresses_new = store(addresses, sizes.size());
    if (are_sizes_new || is_first_) sizes_suit_ = evaluate(of_sizes_, last_.data());
    if (are_sizes_new || are_addresses_new || is_first_) {
      all_suit_ = sizes_suit_ && evaluate(of_addresses_, last_.data());
    }
    is_first_ = false;
    return all_suit_;
  }

 private:
  bool store(std::span<const int64_t> inputs, size_t first) {
    if (std::equal(inputs.begin(), inputs.end(), last_.begin() + first)) return false;
    std::ranges::copy(inputs, last_.begin() + first);
    return true;
  }

  std::vector<Instruction> of_sizes_, of_addresses_;
  std::vector<int64_t> last_;
  bool is_first_ = true, sizes_suit_ = false, all_suit_ = false;
};

}  // namespace opkiln::plans
