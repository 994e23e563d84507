// The CPU as a device. Its kernels are in this library, once for each instruction set.
#pragma once

#include "kernels/runtime/driver.h"

namespace opkiln::cpu {

// The best comes first. toolchains/host/cpu_kernel.bzl has the compiler's flags for each.
inline constexpr const char* kInstructionSets[] = {"avx512", "avx2", "baseline"};

// Returns whether both the processor and the operating system support the instruction set.
OPKILN_EXPORT bool supports(const char* instruction_set);

// Looks up a CPU kernel by name. Its `driver` is null.
OPKILN_EXPORT Status find_kernel(const char* instruction_set, const char* name, Kernel* kernel);

// Runs some of a launch's blocks on the calling thread.
void run_blocks(const Kernel& kernel, uint32_t begin, uint32_t end, const void* arguments);

OPKILN_EXPORT void launch(const Kernel& kernel, uint32_t threads, uint32_t blocks,
                          const void* arguments);

}  // namespace opkiln::cpu
