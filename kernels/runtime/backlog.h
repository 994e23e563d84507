// CPU launches that are collected first, and then run as one on the calling thread's team (team.h).
//
// Nothing waits between two launches, so they must not depend on one another. Blocks start in
// order, and the caller hears when the first so many have finished. It can then send their results
// on, as to a GPU, while the helpers compute the rest.
#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "kernels/runtime/driver.h"

namespace opkiln::cpu {

class OPKILN_EXPORT Backlog {
 public:
  void add(const Kernel& kernel, uint32_t blocks, std::span<const std::byte> arguments);

  uint32_t blocks() const { return launches_.empty() ? 0 : launches_.back().end; }

  // Runs every block. `milestones` are counts of blocks, in rising order. Once the first
  // `milestones[i]` blocks have finished, the calling thread calls `on_reaching(i)`, which must not
  // throw.
  void run(uint32_t threads, std::span<const uint32_t> milestones,
           const std::function<void(size_t)>& on_reaching) const;

  // Any thread may call this. Blocks that are under way finish, but no milestone follows.
  void cancel() { is_cancelled_ = true; }

 private:
  struct Launch {
    Kernel kernel;
    uint32_t begin, end;  // Its blocks, among those of the whole backlog.
    std::vector<std::byte> arguments;
  };

  void run_block(uint32_t block) const;

  std::vector<Launch> launches_;
  std::atomic<bool> is_cancelled_ = false;
};

}  // namespace opkiln::cpu
