// Chooses the vendor header. Each defines the same few primitives in `opkiln::vendor`, and:
//
//   OPKILN_DEVICE                            marks an inlined function that kernels call;
//   OPKILN_OUTLINED                          marks one that is too long to inline at each call;
//   OPKILN_KERNEL(name, threads, Arguments)  opens a kernel that runs in blocks of `threads`, with
//                                            one struct by value, named `arguments`.
//
// OPKILN_TUNED_KERNEL(name, threads, occupancy, Memory, Arguments) opens a GPU kernel whose blocks
// have exactly `threads`, and one `Memory` in dynamic shared memory. The compiler leaves registers
// for `occupancy` warps on each SIMD (NVIDIA's warp scheduler).
//
// OPKILN_GEOMETRY(kernel, name, value) states a number that the host needs to size a kernel's grid.
// Python reads it as `kernel.geometry[name]`.
//
// Kernels are freestanding C++20: no vendor SDK and no standard library beyond <stdint.h>.
#pragma once

#include <stdint.h>

#if defined(OPKILN_INSTRUCTION_SET)
#define OPKILN_ON_CPU 1
#else
#define OPKILN_ON_CPU 0
#endif

#define OPKILN_HAS_MATRIX_CORES                                                          \
  (OPKILN_HAS_MFMA || OPKILN_HAS_MMA || OPKILN_HAS_MMA_VOLTA || OPKILN_HAS_WMMA_GFX11 || \
   OPKILN_HAS_WMMA_GFX12)

#if defined(OPKILN_FACTS_ONLY)
#include "kernels/portable/vendor/facts.h"
#elif defined(OPKILN_MOCK_DEVICE)
#include "kernels/portable/vendor/mock.h"
#elif OPKILN_ON_CPU
#include "kernels/portable/vendor/cpu.h"
#elif defined(__HIP__)
#include "kernels/portable/vendor/amd.h"
#elif defined(__CUDACC__)
#include "kernels/portable/vendor/nvidia.h"
#else
#error "This is device code. Compile it with gpu_kernel() or cpu_kernel()."
#endif

#if !defined(OPKILN_FACTS_ONLY)
#define OPKILN_GEOMETRY(kernel, name, value)
#endif

namespace opkiln {

template <typename A, typename B>
constexpr bool kIsSame = false;
template <typename T>
constexpr bool kIsSame<T, T> = true;

template <typename To, typename From>
OPKILN_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

}  // namespace opkiln
