// Waits for the other ranks, for as long as they live.
#pragma once

#include <optional>

#include "kernels/all_reduce/segment.h"

namespace opkiln::all_reduce {

// Asked every few hundredths of a second whether to go on waiting.
struct Patience {
  bool (*lasts)(void* context) = nullptr;
  void* context = nullptr;
};

// Returns a rank that will never come: one that has died or given up, which may be this one.
std::optional<uint32_t> wait_at_barrier(const Segment& segment, uint32_t stripe,
                                        const Patience& patience = {});

}  // namespace opkiln::all_reduce
