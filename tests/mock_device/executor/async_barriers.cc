// A model of mbarriers, from NVIDIA's PTX manual.
#include "tests/mock_device/executor/async_barriers.h"

#include <deque>
#include <format>
#include <map>

#include "kernels/portable/warpgroup/mock_interface.h"
#include "tests/mock_device/executor/block.h"
#include "tests/mock_device/executor/holds.h"
#include "tests/mock_device/executor/wave.h"

namespace opkiln::mock {
namespace {

constexpr uint32_t kMostCount = (1 << 20) - 1;  // It limits both arrivals and bytes.

struct Transfer {
  uint32_t bytes;
  std::function<void()> land;
};

struct Barrier {
  size_t offset;  // Messages name it by its place in its variable.
  uint32_t arrivals, missing_arrivals;
  uint32_t missing_bytes = 0, phase = 0;
  std::deque<Transfer> transfers = {};

  std::string name() const { return std::format("the barrier at byte {}", offset); }

  void end_phase_if_complete() {
    if (missing_arrivals == 0 && missing_bytes == 0) ++phase, missing_arrivals = arrivals;
  }

  void arrive(uint32_t bytes) {
    if (missing_arrivals == 0) fail(name() + " gets an arrival before its copies were awaited");
    if (bytes > kMostCount - missing_bytes) fail(name() + " cannot count so many bytes");
    missing_bytes += bytes;
    --missing_arrivals;
    end_phase_if_complete();
  }

  bool try_to_end(uint32_t parity) {
    while (phase % 2 == parity && missing_arrivals == 0 && !transfers.empty()) {
      const Transfer& next = transfers.front();
      if (next.bytes > missing_bytes) fail(name() + " gets more bytes than were announced");
      next.land();
      missing_bytes -= next.bytes;
      transfers.pop_front();
      end_phase_if_complete();
    }
    return phase % 2 != parity;
  }

  std::string describe() const {
    return std::format("phase {} of {}, which lacks {} arrivals and {} bytes", phase, name(),
                       missing_arrivals, missing_bytes);
  }
};

struct Barriers : BlockState {
  std::map<const uint64_t*, Barrier> at;

  void check_at_end() const override {
    for (const auto& [word, barrier] : at) {
      if (!barrier.transfers.empty()) fail("nobody waited for a bulk copy at " + barrier.name());
    }
  }
};

Barrier& barrier_at(const uint64_t* word) {
  auto& barriers = of_block<Barriers>().at;
  const auto found = barriers.find(word);
  if (found == barriers.end()) fail("a barrier is used before it is initialized");
  return found->second;
}

struct Wait {
  const uint64_t* word;
  uint32_t parity, warp;

  bool operator==(const Wait&) const = default;
};

void wait(std::span<void* const> lanes) {
  const auto [word, parity, warp] = common_operands<Wait>(lanes);
  Barrier& barrier = barrier_at(word);
  hold_wave(warp, {[&barrier, parity] { return barrier.try_to_end(parity); },
                   [&barrier] { return barrier.describe(); }});
}

}  // namespace

void init_barrier(uint64_t* barrier, uint32_t arrivals) {
  const std::span<char> variable = shared_variable_at(barrier);
  if (variable.empty()) fail("a barrier is not in shared memory");
  if (arrivals == 0 || arrivals > kMostCount) fail("a barrier cannot count so many arrivals");
  const size_t offset = reinterpret_cast<char*>(barrier) - variable.data();
  if (!of_block<Barriers>().at.emplace(barrier, Barrier{offset, arrivals, arrivals}).second) {
    fail("a barrier is initialized twice");
  }
}

void arrive(uint64_t* barrier) { barrier_at(barrier).arrive(0); }
void arrive_expecting(uint64_t* barrier, uint32_t bytes) { barrier_at(barrier).arrive(bytes); }

void wait_for_phase(uint64_t* barrier, uint32_t parity) {
  if (parity > 1) fail("a parity is neither 0 nor 1");
  Wait operands = {barrier, parity, current_warp()};
  run_with_wave(wait, &operands);
}

void land_when_awaited(uint64_t* barrier, uint32_t bytes, std::function<void()> land) {
  barrier_at(barrier).transfers.push_back({bytes, std::move(land)});
}

void warp_barrier() {
  run_with_wave([](std::span<void* const> /*lanes*/) {}, nullptr);
}

}  // namespace opkiln::mock
