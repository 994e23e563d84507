// Primitives for a kernel that streams packed weights from memory and unpacks them in registers.
#pragma once

#include "kernels/portable/floats.h"
#include "kernels/portable/vector.h"

namespace opkiln {

// Loads 16 bytes that this block reads only once, and that the kernel never writes. On NVIDIA's
// GPUs they take no line of the L1 cache, which is left to what the block's warps share.
OPKILN_DEVICE Vector<uint32_t, 4> load_once(const uint32_t* address) {
#if defined(__CUDACC__)
  Vector<uint32_t, 4> words;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(address));
  return words;
#else
  return load<4>(address);
#endif
}

// Has the warp wait here for the loads that bring `words`, which were started together.
template <uint32_t kWords>
OPKILN_DEVICE void wait_for(const Vector<uint32_t, kWords>& words) {
#if defined(__CUDACC__)
  // ptxas waits only for an operand of an instruction that it cannot delete. This one signals a
  // profiler's counter for some arbitrary value, and needs no branch. ptxas counts all the loads on
  // one scoreboard, so one word will do.
  asm volatile("{.reg .pred p; setp.eq.u32 p, %0, 0x5ca1ab1e; @p pmevent 0;}" ::"r"(words[0]));
#else
#pragma unroll
  for (const uint32_t word : words.elements) vendor::compute_now(bit_cast<float>(word));
#endif
}

// Shifts each word left by kBits, or right by -kBits. The bits that come in may be anything.
template <int32_t kBits, uint32_t kWords>
OPKILN_DEVICE Vector<uint32_t, kWords> shift_unmasked(Vector<uint32_t, kWords> words) {
  static_assert(kWords % 2 == 0);
  uint32_t distance = kBits < 0 ? -kBits : kBits;
  const auto shifted = [&](auto bits) { return kBits < 0 ? bits >> distance : bits << distance; };
#if defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__)
  // From CDNA 2 on, LLVM's scheduling model has a 64-bit shift at full rate. Clang would make it
  // two again if it knew the distance, or if the words were joined by arithmetic.
  using Pair = uint32_t __attribute__((ext_vector_type(2)));
  asm("" : "+s"(distance));
#pragma unroll
  for (uint32_t i = 0; i < kWords; i += 2) {
    const uint64_t pair = shifted(__builtin_bit_cast(uint64_t, Pair{words[i], words[i + 1]}));
    words[i] = pair;
    words[i + 1] = pair >> 32;
  }
#else
#pragma unroll
  for (uint32_t& word : words.elements) word = shifted(word);
#endif
  return words;
}

// Returns two values as a pair of fp16. Those that need rounding may be rounded either way.
OPKILN_DEVICE uint32_t pack_fp16(float low, float high) {
#if defined(__AMDGCN__)
  // Truncation takes one instruction, where rounding to nearest takes three.
  return __builtin_bit_cast(uint32_t, __builtin_amdgcn_cvt_pkrtz(low, high));
#else
  return bit_cast<uint32_t>(round_to<Half>(Vector<float, 2>{low, high}));
#endif
}

// Takes the bits of `where_set` that are in kMask, and the others from `elsewhere`.
template <uint32_t kMask>
OPKILN_DEVICE uint32_t blend(uint32_t where_set, uint32_t elsewhere) {
#if defined(__AMDGCN__)
  // This is one v_bfi. With a mask that it knows, clang would choose two or three instructions.
  uint32_t mask = kMask;
  asm("" : "+s"(mask));
  return ((where_set ^ elsewhere) & mask) ^ elsewhere;
#else
  return (where_set & kMask) | (elsewhere & ~kMask);
#endif
}

#if defined(__AMDGCN__)
#define OPKILN_LOOKS_UP_BYTES 1

// Replaces each byte of `indices`, which is below 4, by that byte of `table`. 0x0c gives zero.
OPKILN_DEVICE uint32_t look_up_bytes(uint32_t table, uint32_t indices) {
  return __builtin_amdgcn_perm(0, table, indices);
}
#endif

}  // namespace opkiln
