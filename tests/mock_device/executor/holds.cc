// Chooses at random among the warps that can go on, so that no order passes for an enforced one.
#include "tests/mock_device/executor/holds.h"

#include <algorithm>
#include <format>

#include "tests/mock_device/executor/block.h"
#include "tests/mock_device/executor/wave.h"

namespace opkiln::mock {
namespace {

struct Holds : BlockState {
  std::vector<uint32_t> waves;  // Those that are held.
  Hold of_wave[kMostWarps];
};

[[noreturn]] void report_deadlock(Holds& holds) {
  std::ranges::sort(holds.waves);
  std::string problem = "there is a deadlock: ";
  for (const uint32_t wave : holds.waves) {
    problem += std::format("warp {} waits for {}; ", wave, holds.of_wave[wave].describe());
  }
  fail(problem + "any other warp has ended or is at the block's barrier");
}

}  // namespace

void hold_wave(uint32_t wave, Hold hold) {
  Holds& holds = of_block<Holds>();
  holds.waves.push_back(wave);
  holds.of_wave[wave] = std::move(hold);
}

bool is_held(uint32_t wave) {
  return !block_states.empty() && std::ranges::count(of_block<Holds>().waves, wave) != 0;
}

std::optional<uint32_t> release_a_wave(std::mt19937_64& random) {
  if (block_states.empty()) return {};
  Holds& holds = of_block<Holds>();
  if (holds.waves.empty()) return {};
  std::ranges::shuffle(holds.waves, random);
  for (const bool ends_last : {false, true}) {
    for (const uint32_t wave : holds.waves) {
      const Hold& hold = holds.of_wave[wave];
      if (hold.ends_last != ends_last || !hold.try_to_end()) continue;
      std::erase(holds.waves, wave);
      return wave;
    }
  }
  report_deadlock(holds);
}

}  // namespace opkiln::mock
