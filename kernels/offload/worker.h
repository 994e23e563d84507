// What each of an engine's threads does.
#pragma once

#include <cstdlib>
#include <memory>
#include <optional>
#include <vector>

#include "kernels/offload/channel.h"
#include "kernels/offload/schedule.h"

namespace opkiln::offload {

// Keeps a channel full of blocks, and sees each through to its last byte or to an error.
class Worker {
 public:
  Worker(Schedule& schedule, std::unique_ptr<Channel> channel);

  // Returns when the schedule is closed.
  void run();

 private:
  struct Free {
    void operator()(std::byte* memory) const { std::free(memory); }
  };

  struct Slot {
    Schedule::Block block;
    std::byte* memory;  // The block's own memory, or `bounce`.
    uint64_t moved;
    uint32_t retries;
    // A bounce buffer, for memory that is not aligned for direct I/O.
    std::unique_ptr<std::byte, Free> bounce;
  };

  void begin(const Schedule::Block& block);
  void call(uint32_t index);
  // Returns the block's errno, or nothing if it needs another call.
  static std::optional<int> advance(Slot& slot, int64_t result);
  void end(uint32_t index, int error);

  Schedule& schedule_;
  std::unique_ptr<Channel> channel_;
  std::vector<Slot> slots_;
  std::vector<uint32_t> free_slots_;
};

}  // namespace opkiln::offload
