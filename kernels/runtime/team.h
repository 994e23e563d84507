// Helper threads that belong to one calling thread, for programs that place their threads on cores.
//
// The threads of thread_pool.h serve one caller at a time, and stay on the cores of the first.
// DeepSpeed's Reflow instead gives each of its workers a set of cores, changes those sets as it
// goes, and keeps other cores free for the thread that drives the GPU.
#pragma once

#include <cstdint>
#include <functional>

namespace opkiln {

using TeamWork = std::function<void(bool is_caller)>;

// Calls `work` on the calling thread, and on each of up to `threads` - 1 helpers that wakes before
// that call returns. The helpers run on the cores that the caller may now use, and end when it
// does. `work` must not throw.
void run_on_team(uint32_t threads, const TeamWork& work);

}  // namespace opkiln
