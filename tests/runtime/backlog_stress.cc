// Runs backlogs from several threads at once, and cancels some, for the sanitizers to watch.
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "kernels/runtime/backlog.h"
#include "kernels/runtime/cpu.h"

namespace opkiln::cpu {

// The only kernel here counts the runs of each block, with plain stores that a race would show in.
void run_blocks(const Kernel&, uint32_t begin, uint32_t end, const void* arguments) {
  int* const runs = *static_cast<int* const*>(arguments);
  for (uint32_t block = begin; block < end; ++block) ++runs[block];
}

namespace {

void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "%s\n", what);
  std::abort();
}

void run_one(uint32_t round) {
  const uint32_t first = round * 7 % 50, count = first + round % 90;
  std::vector<int> runs(count);
  Backlog backlog;
  int* const starts[] = {runs.data(), runs.data() + first};
  backlog.add({}, first, std::as_bytes(std::span(starts).first(1)));
  backlog.add({}, count - first, std::as_bytes(std::span(starts).last(1)));

  const uint32_t milestones[] = {count / 3, count / 3, count / 2, count};
  const bool cancels = round % 5 == 0;
  size_t reached = 0;
  backlog.run(1 + round % 6, milestones, [&](size_t index) {
    require(index == reached++, "a milestone came out of order");
    for (uint32_t block = 0; block < milestones[index]; ++block) {
      require(runs[block] == 1, "a milestone came before its blocks");
    }
    if (cancels) std::thread([&] { backlog.cancel(); }).join();
  });
  require(reached == (cancels ? 1 : std::size(milestones)), "wrong number of milestones");
  for (const int each : runs) require(each <= 1, "a block ran twice");
}

}  // namespace
}  // namespace opkiln::cpu

int main() {
  std::vector<std::thread> callers;
  for (uint32_t caller = 0; caller < 3; ++caller) {
    callers.emplace_back([caller] {
      for (uint32_t round = caller; round < 300; ++round) opkiln::cpu::run_one(round);
    });
  }
  for (std::thread& caller : callers) caller.join();
}
