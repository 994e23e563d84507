// C++'s arithmetic, which the compiler turns into many instructions that the wheel does not have.
// Each `lanes_` kernel computes an element in every thread. Each `blocks_` kernel computes one in
// every block, and so on the scalar ALU where that can.
#include "kernels/portable/floats.h"
#include "kernels/portable/lanes.h"

namespace opkiln {

constexpr uint32_t kThreads = 64;

struct Buffers {
  const void *a, *b;
  void* output;
};

template <typename T, typename Function>
OPKILN_DEVICE void apply(const Buffers& buffers, uint32_t index, Function function) {
  const auto result = function(load(static_cast<const T*>(buffers.a) + index),
                               load(static_cast<const T*>(buffers.b) + index));
  store(static_cast<T*>(buffers.output) + index, Vector<T, 1>{T(result)});
}

#define OPERATION(name, T, expression)                                                        \
  OPKILN_KERNEL(lanes_##name##_##T, kThreads, Buffers) {                                      \
    apply<T>(arguments, block_index() * kThreads + thread_index(),                            \
             [](T a, [[maybe_unused]] T b) { return expression; });                           \
  }                                                                                           \
  OPKILN_KERNEL(blocks_##name##_##T, kThreads, Buffers) {                                     \
    apply<T>(arguments, block_index(), [](T a, [[maybe_unused]] T b) { return expression; }); \
  }

// The index is not known until it runs, so the array is in scratch memory.
template <typename T>
OPKILN_DEVICE T through_scratch(T a, T b) {
  T multiples[130];
  for (uint32_t i = 0; i <= (b & 127) + 1u; ++i) multiples[i] = uint64_t(a) * i;
  return multiples[b & 7];
}

// With the same index in every lane, a small array stays in registers.
OPKILN_DEVICE uint32_t through_registers(uint32_t a, uint32_t b) {
  uint32_t multiples[16];
  for (uint32_t i = 0; i < 16; ++i) multiples[i] = a * i;
  multiples[block_index() % 16] = b;
  return multiples[(block_index() + 1) % 16] - a * ((block_index() + 1) % 16) + a;
}

// The compiler cannot tell which memory the pointer is to, and uses flat instructions.
OPKILN_DEVICE uint32_t through_either(uint32_t a, uint32_t b) {
  volatile uint32_t in_scratch;
  uint32_t& in_lds = shared<Vector<uint32_t, kThreads>>()[thread_index()];
  volatile uint32_t* const place = b & 1 ? &in_scratch : &in_lds;
  *place = a;
  return *place;
}

template <typename Byte>
OPKILN_DEVICE uint32_t dot_of_bytes(uint32_t a, uint32_t b) {
  uint32_t sum = a;
  for (uint32_t at = 0; at < 32; at += 8) sum += Byte(a >> at) * Byte(b >> at);
  return sum;
}

// No test launches this, and it must not keep the others from running.
OPKILN_KERNEL(unknown, kThreads, Buffers) {
#if defined(__AMDGCN__)
  asm volatile("s_sethalt 1");
#endif
  store(static_cast<float*>(arguments.output), Vector<float, 1>{});
}

#define ORDERED(T)            \
  OPERATION(divide, T, a / b) \
  OPERATION(                  \
      compare, T,             \
      (a < b) + 2 * (a <= 100) + 4 * (a == b) + 8 * (b >= 7) + 16 * (a > 50) + 32 * (b != 1))

#define INTEGER(T)                                                                  \
  ORDERED(T)                                                                        \
  OPERATION(remainder, T, a % b)                                                    \
  OPERATION(by_seven, T, a / 7)                                                     \
  OPERATION(polynomial, T, uint64_t(a) * b + a - 3 * uint64_t(b))                   \
  OPERATION(shifts, T, (uint64_t(a) << (b & 7)) ^ (a >> (b & (8 * sizeof(T) - 1)))) \
  OPERATION(logic, T, (~(a ^ b) & (a >> 3)) | (~(a >> 2) & ~b))                     \
  OPERATION(extremes, T, (a < b ? a : b) ^ ((a > 9 ? a : 9) >> 1))                  \
  OPERATION(distance, T, a > b ? uint64_t(a) - b : 0)                               \
  OPERATION(scratch, T, through_scratch(a, b))

#define UNSIGNED(T)                                                                              \
  INTEGER(T)                                                                                     \
  OPERATION(bits, T, __builtin_popcountg(a) + 3 * __builtin_clzg(a, 70) + __builtin_ctzg(b, 70)) \
  OPERATION(reverse, T, __builtin_elementwise_bitreverse(a))

#define FLOAT(T)                                                   \
  ORDERED(T)                                                       \
  OPERATION(polynomial, T, T(T(a* b) + a) - b)                     \
  OPERATION(floor, T, __builtin_elementwise_floor(a))              \
  OPERATION(ceil, T, __builtin_elementwise_ceil(a))                \
  OPERATION(trunc, T, __builtin_elementwise_trunc(a))              \
  OPERATION(rint, T, __builtin_elementwise_roundeven(a))           \
  OPERATION(whole, T, a > -6e4 && a < 6e4 ? T(int32_t(a)) : T(-1)) \
  OPERATION(is_normal, T, __builtin_isnormal(a))

using int8 = int8_t;
using int16 = int16_t;
using int32 = int32_t;
using int64 = int64_t;
using uint16 = uint16_t;
using uint32 = uint32_t;
using uint64 = uint64_t;
using float32 = float;
using float64 = double;

INTEGER(int8)
INTEGER(int16)
INTEGER(int32)
INTEGER(int64)
UNSIGNED(uint16)
UNSIGNED(uint32)
UNSIGNED(uint64)
OPERATION(registers, uint32, through_registers(a, b))
OPERATION(either, uint32, through_either(a, b))
OPERATION(signed_dot, uint32, dot_of_bytes<int8>(a, b))
OPERATION(unsigned_dot, uint32, dot_of_bytes<uint8_t>(a, b))
OPERATION(difference, uint32, (a > b ? a - b : b - a) + 5)
FLOAT(float32)
FLOAT(float64)

}  // namespace opkiln
