// Warp-wide instructions, which read and write the registers of all of a warp's (wave's) lanes.
#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace opkiln::mock {

// An instruction is called once for the warp, with what each lane passed as `registers`.
using WaveInstruction = void (*)(std::span<void* const> lanes);

// A lane calls this. It returns once the whole warp has come here and the instruction has run.
void run_with_wave(WaveInstruction instruction, void* registers, uint32_t line = __builtin_LINE());

// An instruction calls this to end the launch with an error.
[[noreturn]] void fail(const std::string& problem);

}  // namespace opkiln::mock
