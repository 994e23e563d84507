// The CPU as a device. Its kernels are in this library, once for each instruction set.
#pragma once

#include "kernels/runtime/driver.h"

namespace opkiln::cpu {

// Best first. toolchains/host/instruction_sets.bzl has the compiler's flags for each.
inline constexpr const char* kInstructionSets[] = {"avx512", "avx2", "baseline"};

// Whether both the processor and the operating system have it.
OPKILN_EXPORT bool supports(const char* instruction_set);

// The kernel has no driver.
OPKILN_EXPORT Status find_kernel(const char* instruction_set, const char* name, Kernel* kernel);

OPKILN_EXPORT void launch(const Kernel& kernel, uint32_t threads, uint32_t blocks,
                          const void* arguments);

}  // namespace opkiln::cpu
