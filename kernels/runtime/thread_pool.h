// The threads that run CPU kernels. OpenMP's would hang in a forked child.
#pragma once

#include <cstdint>
#include <functional>

namespace opkiln {

using RangeFunction = std::function<void(uint32_t begin, uint32_t end)>;

// Calls `function` on ranges that together cover [0, count) once, on the calling thread and up to
// `threads` - 1 others. Any thread may call this, but the pool serves one caller at a time.
void parallel_for(uint32_t threads, uint32_t count, const RangeFunction& function);

}  // namespace opkiln
