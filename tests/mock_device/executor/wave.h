// Instructions that read and write the registers of all of a wave's lanes.
#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace opkiln::mock {

// It is called once, with what each lane passed as `registers`.
using WaveInstruction = void (*)(std::span<void* const> lanes);

// From a lane. It returns once the whole wave has come here and the instruction has run.
void run_with_wave(WaveInstruction instruction, void* registers, uint32_t line = __builtin_LINE());

// From an instruction. It ends the launch.
[[noreturn]] void fail(const std::string& problem);

}  // namespace opkiln::mock
