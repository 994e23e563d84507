// Warps that wait for something other than the block's barrier, and the choice of which goes on.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <random>
#include <string>

namespace opkiln::mock {

struct Hold {
  std::function<bool()> try_to_end;       // The warp goes on as soon as this has returned true.
  std::function<std::string()> describe;  // It says what the warp waits for, after a deadlock.
  bool ends_last = false;                 // Whether to try it only when no other warp can go on.
};

// A warp-wide instruction calls this to make its warp yield to the others.
void hold_wave(uint32_t wave, Hold hold);

bool is_held(uint32_t wave);

// Returns a warp that can go on, or nothing if none is held. It fails if all are held for ever.
std::optional<uint32_t> release_a_wave(std::mt19937_64& random);

}  // namespace opkiln::mock
