// Primitives for a kernel that streams packed weights from memory and unpacks them in registers.
#pragma once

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
