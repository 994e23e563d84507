// Shares out a backlog's blocks in order, and follows how many at its front have finished.
#include "kernels/runtime/backlog.h"

#include <algorithm>

#include "kernels/runtime/cpu.h"
#include "kernels/runtime/team.h"

namespace opkiln::cpu {
namespace {

// Long turns suit the prefetchers, but a milestone is noticed only between two of the caller's.
constexpr uint32_t kLongestTurn = 8;
constexpr uint32_t kBlocksWorthAThread = 2;

}  // namespace

void Backlog::add(const Kernel& kernel, uint32_t blocks, std::span<const std::byte> arguments) {
  const uint32_t begin = this->blocks();
  launches_.push_back({kernel, begin, begin + blocks, {arguments.begin(), arguments.end()}});
}

void Backlog::run_block(uint32_t block) const {
  const Launch& launch = *std::ranges::upper_bound(launches_, block, {}, &Launch::end);
  run_blocks(launch.kernel, block - launch.begin, block - launch.begin + 1,
             launch.arguments.data());
}

void Backlog::run(uint32_t threads, std::span<const uint32_t> milestones,
                  const std::function<void(size_t)>& on_reaching) const {
  const uint32_t count = blocks();
  threads = std::max(1u, std::min(threads, count / kBlocksWorthAThread));
  std::atomic<uint32_t> next = 0;
  std::vector<std::atomic<bool>> is_finished(count);

  uint32_t front = 0;
  size_t reached = 0;
  const auto report = [&] {
    while (front < count && is_finished[front].load(std::memory_order_acquire)) ++front;
    while (!is_cancelled_ && reached < milestones.size() && milestones[reached] <= front) {
      on_reaching(reached++);
    }
  };

  run_on_team(threads, [&](bool is_caller) {
    for (uint32_t begin = next; begin < count && !is_cancelled_; begin = next) {
      // The last turns are short, so that all threads finish together.
      const uint32_t end = begin + std::clamp((count - begin) / (2 * threads), 1u, kLongestTurn);
      if (!next.compare_exchange_weak(begin, end)) continue;
      for (uint32_t block = begin; block < end; ++block) {
        run_block(block);
        is_finished[block].store(true, std::memory_order_release);
      }
      if (is_caller) report();
    }
  });
  report();
}

}  // namespace opkiln::cpu
