// Models of bar.arrive, bar.sync and bar.warp.sync, from NVIDIA's PTX manual.
#include <bitset>
#include <format>

#include "kernels/portable/warpgroup/mock_interface.h"
#include "tests/mock_device/executor/block.h"
#include "tests/mock_device/executor/holds.h"
#include "tests/mock_device/executor/wave.h"

namespace opkiln::mock {
namespace {

constexpr uint32_t kNames = 16;

struct NamedBarrier {
  std::bitset<kMostWarps> warps;  // Those that have come since it last opened.
  uint32_t threads = 0, openings = 0;

  uint32_t present() const { return warps.count() * kWarpSize; }
};

struct NamedBarriers : BlockState {
  NamedBarrier named[kNames];

  void check_at_end() const override {
    for (uint32_t name = 0; name < kNames; ++name) {
      if (named[name].warps.any())
        fail(std::format("named barrier {} is left with arrivals", name));
    }
  }
};

struct Visit {
  uint32_t name, threads, warp;
  bool waits;

  bool operator==(const Visit&) const = default;
};

void visit(std::span<void* const> lanes) {
  const auto [name, threads, warp, waits] = common_operands<Visit>(lanes);
  if (name == 0 || name >= kNames) fail("named barriers count from 1 to 15, as 0 is the block's");
  NamedBarrier& barrier = of_block<NamedBarriers>().named[name];
  if (threads == 0 || threads % kWarpSize || (barrier.warps.any() && threads != barrier.threads)) {
    fail(std::format("named barrier {} cannot count {} threads", name, threads));
  }
  if (barrier.warps[warp]) fail(std::format("warp {} came twice to named barrier {}", warp, name));
  if (waits) {
    hold_wave(warp, {[&barrier, before = barrier.openings] { return barrier.openings != before; },
                     [&barrier, name] {
                       return std::format("named barrier {}, which has {} of {} threads", name,
                                          barrier.present(), barrier.threads);
                     }});
  }
  barrier.threads = threads;
  barrier.warps.set(warp);
  if (barrier.present() == threads) barrier.warps.reset(), ++barrier.openings;
}

}  // namespace

void arrive_at_named(uint32_t name, uint32_t threads) {
  Visit operands = {name, threads, current_warp(), /*waits=*/false};
  run_with_wave(visit, &operands);
}

void wait_at_named(uint32_t name, uint32_t threads) {
  Visit operands = {name, threads, current_warp(), /*waits=*/true};
  run_with_wave(visit, &operands);
}

void warp_barrier() {
  run_with_wave([](std::span<void* const> /*lanes*/) {}, nullptr);
}

}  // namespace opkiln::mock
