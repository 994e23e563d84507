// What a bulk copy needs of an mbarrier.
#pragma once

#include <cstdint>
#include <functional>

namespace opkiln::mock {

// Calls `land` as late as it can: when a warp waits at the barrier, and only bytes are missing.
void land_when_awaited(uint64_t* barrier, uint32_t bytes, std::function<void()> land);

}  // namespace opkiln::mock
