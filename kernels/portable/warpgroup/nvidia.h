// Hopper's asynchronous instructions, each in a wrapper. They need the target sm_90a.
#pragma once

#include "kernels/portable/warpgroup/tensor_map.h"

namespace opkiln::vendor {

// The asynchronous units know shared memory only by its own 32-bit addresses.
OPKILN_DEVICE uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// The swizzle is a function of the address, and repeats every 1,024 bytes.
template <typename T>
OPKILN_DEVICE T& aligned_dynamic_shared() {
  extern __shared__ __align__(1024) char swizzled_memory[];
  return *reinterpret_cast<T*>(swizzled_memory);
}

// Lanes may drift apart, so one of them can speak for the others' accesses only after this.
OPKILN_DEVICE void warp_barrier() { __syncwarp(); }

// It is true in lane 0. Unlike a comparison, it tells ptxas that just one lane goes on, which lets
// a bulk copy take its operands straight from the uniform registers.
OPKILN_DEVICE bool is_elected() {
  uint32_t is_it;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(is_it));
  return is_it;
}

// Adds one to a word of global memory, and returns what it was.
OPKILN_DEVICE uint32_t count_up(uint32_t* counter) {
  __builtin_assume(__isGlobal(counter));
  return atomicAdd(counter, 1);
}

// setmaxnreg. A launch gives every warp as many registers, but a warpgroup that only starts copies
// needs few, and can pass the rest to those that hold the sums.
template <uint32_t kRegisters>
OPKILN_DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <uint32_t kRegisters>
OPKILN_DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// An mbarrier is a word of shared memory, so the copy engine can signal it as a thread does. A
// phase ends once it has had `arrivals`, and all the bytes that those announced.
OPKILN_DEVICE void init_barrier(uint64_t* barrier, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)),
               "r"(arrivals)
               : "memory");
}

OPKILN_DEVICE void arrive(uint64_t* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

OPKILN_DEVICE void arrive_expecting(uint64_t* barrier, uint32_t bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
      "r"(bytes)
      : "memory");
}

// The barrier keeps only the parity of its phase, and this returns once that differs from `parity`.
// try_wait sleeps in hardware, where a spin would take issue slots, but may time out.
OPKILN_DEVICE void wait_for_phase(uint64_t* barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred is_over; again:"
      "  mbarrier.try_wait.parity.shared::cta.b64 is_over, [%0], %1;"
      "  @!is_over bra again; }" ::"r"(shared_address(barrier)),
      "r"(parity)
      : "memory");
}

// The copy engine and the tensor cores reach shared memory by a path of their own, the async proxy.
// They see a thread's ordinary stores only if it has called this before the barrier that follows.
OPKILN_DEVICE void publish_stores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// One instruction of one lane copies a box, with no registers for addresses and no bounds checks.
// The box's bytes count towards the barrier's phase as they arrive.
OPKILN_DEVICE void start_bulk_copy(void* to, const TensorMap& map, Corner corner,
                                   uint64_t* barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(shared_address(to)),
      "l"(&map), "r"(corner.column), "r"(corner.row), "r"(corner.third), "r"(corner.fourth),
      "r"(corner.fifth), "r"(shared_address(barrier))
      : "memory");
}

// A wgmma reads its registers long after it is issued, and outside the scoreboard. This must come
// between the instructions that wrote them and the first wgmma of a group.
OPKILN_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Makes a group of the warp's wgmmas since the last call. Groups finish in order.
OPKILN_DEVICE void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Until its group is finished, a wgmma owns its sums, its registers of A, and what it reads of
// shared memory.
template <uint32_t kLatest>
OPKILN_DEVICE void finish_products_but() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLatest) : "memory");
}

// The compiler thinks that a wgmma's sums are ready at once. It moves no access to one across this.
OPKILN_DEVICE void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }

// An instruction names each of its up to 64 sums, and so each width needs its own text.
#define OPKILN_SUMS_4(i) "+f"(*sums[i]), "+f"(*sums[i + 1]), "+f"(*sums[i + 2]), "+f"(*sums[i + 3])
#define OPKILN_SUMS_16(i) \
  OPKILN_SUMS_4(i), OPKILN_SUMS_4(i + 4), OPKILN_SUMS_4(i + 8), OPKILN_SUMS_4(i + 12)
#define OPKILN_SUMS_32(i) OPKILN_SUMS_16(i), OPKILN_SUMS_16(i + 16)
#define OPKILN_SUMS_64(i) OPKILN_SUMS_32(i), OPKILN_SUMS_32(i + 32)

#define OPKILN_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define OPKILN_NAMES_32                                                           \
  OPKILN_NAMES_16                                                                 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, " \
  "%31"
#define OPKILN_NAMES_64                                                              \
  OPKILN_NAMES_32                                                                    \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

#define OPKILN_WGMMA_OF(type, columns, count, operands, ...)                         \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type \
               " {" OPKILN_NAMES_##count "}, " operands ";"                          \
               : OPKILN_SUMS_##count(0)                                              \
               : __VA_ARGS__)
#define OPKILN_WGMMA(columns, count, ...)                 \
  if constexpr (kSums == count && kIsBFloat16) {          \
    OPKILN_WGMMA_OF("bf16", columns, count, __VA_ARGS__); \
  } else if constexpr (kSums == count) {                  \
    OPKILN_WGMMA_OF("f16", columns, count, __VA_ARGS__);  \
  }

// wgmma: four warps add A (64 x 16) * B (16 x N) to their sums, while they go on with other work.
// Only this reaches the tensor cores' full rate, as all four share each read of B. Both operands
// are described by words that say where they are in shared memory.
template <bool kIsBFloat16, bool kAccumulates, bool kTransposesA, bool kTransposesB, uint32_t kSums>
OPKILN_DEVICE void start_product(float* const (&sums)[kSums], uint64_t a, uint64_t b) {
  static_assert(kSums == 16 || kSums == 32 || kSums == 64);
#define OPKILN_INPUTS "l"(a), "l"(b), "n"(+kAccumulates), "n"(+kTransposesA), "n"(+kTransposesB)
  OPKILN_WGMMA(32, 16, "%16, %17, %18, 1, 1, %19, %20", OPKILN_INPUTS)
  OPKILN_WGMMA(64, 32, "%32, %33, %34, 1, 1, %35, %36", OPKILN_INPUTS)
  OPKILN_WGMMA(128, 64, "%64, %65, %66, 1, 1, %67, %68", OPKILN_INPUTS)
#undef OPKILN_INPUTS
}

// The same with A in registers, which saves the trip through shared memory between two GEMMs.
template <bool kIsBFloat16, bool kAccumulates, bool kTransposesA, bool kTransposesB, uint32_t kSums>
OPKILN_DEVICE void start_product(float* const (&sums)[kSums], const uint32_t* const (&a)[4],
                                 uint64_t b) {
  static_assert((kSums == 16 || kSums == 32 || kSums == 64) && !kTransposesA);
#define OPKILN_INPUTS \
  "r"(*a[0]), "r"(*a[1]), "r"(*a[2]), "r"(*a[3]), "l"(b), "n"(+kAccumulates), "n"(+kTransposesB)
  OPKILN_WGMMA(32, 16, "{%16, %17, %18, %19}, %20, %21, 1, 1, %22", OPKILN_INPUTS)
  OPKILN_WGMMA(64, 32, "{%32, %33, %34, %35}, %36, %37, 1, 1, %38", OPKILN_INPUTS)
  OPKILN_WGMMA(128, 64, "{%64, %65, %66, %67}, %68, %69, 1, 1, %70", OPKILN_INPUTS)
#undef OPKILN_INPUTS
}

// stmatrix: writes four 8x8 matrices from fragments to shared memory, in a quarter of the
// instructions that plain stores would take. Each lane gives the address of one row.
OPKILN_DEVICE void store_matrices(void* row, const uint32_t* words) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
      : "memory");
}

}  // namespace opkiln::vendor
