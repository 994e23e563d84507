// Warp-wide instructions, which read and write the registers of all of a warp's (wave's) lanes.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "kernels/portable/vendor/mock_interface.h"

namespace opkiln::mock {

// These are NVIDIA's, for the instructions that only its GPUs have.
constexpr uint32_t kWarpSize = 32, kMostWarps = 32;
inline uint32_t current_warp() { return current_thread / kWarpSize; }

// An instruction is called once for the warp, with what each lane passed as `registers`.
using WaveInstruction = void (*)(std::span<void* const> lanes);

// A lane calls this. It returns once the whole warp has come here and the instruction has run.
void run_with_wave(WaveInstruction instruction, void* registers, uint32_t line = __builtin_LINE());

// An instruction or a lane calls this to end the launch with an error.
[[noreturn]] void fail(const std::string& problem);

// Returns the operands of an instruction to which every lane must pass the same ones.
template <typename Operands>
Operands common_operands(std::span<void* const> lanes) {
  const Operands& first = *static_cast<const Operands*>(lanes[0]);
  for (const void* lane : lanes) {
    if (*static_cast<const Operands*>(lane) != first) fail("a wave's lanes have diverged");
  }
  return first;
}

}  // namespace opkiln::mock
