// A wave's memory requests that have been issued and not yet waited for.
//
// AMD's hardware has no scoreboard for memory. A load's register holds its old value until the data
// arrives, and it is up to the program to wait on the right counter first. Here every access takes
// effect at once, and this class catches the programs for which that made a difference.
#pragma once

#include <cstring>
#include <optional>

#include "tests/mock_device/interpreter/machine/counts.h"
#include "tests/mock_device/interpreter/machine/registers.h"

namespace opkiln::interpreter {

// These are gfx12's counters. Earlier generations have vmcnt and vscnt for the first two, of which
// gfx9 has only vmcnt, and they add up the last two in lgkmcnt.
enum Counter : uint32_t { kLoadCnt, kStoreCnt, kDsCnt, kKmCnt, kCounterCount };

struct Request {
  Registers destination = {};
  // Set for an access that must be complete when the wave reaches a barrier.
  const char* barrier_hazard = nullptr;
  uint32_t global_bytes = 0;  // What a global load brings each lane.
};

class Waits {
 public:
  explicit Waits(Counts& counts) : counts_(counts) {}

  void issue(Counter counter, const Request& request);

  // Waits until no more than `allowed` of the counter's requests are outstanding.
  void wait(Counter counter, uint32_t allowed);

  // Fails if a request may yet write one of the registers.
  void check(Registers registers) const {
    uint64_t first_eight;
    std::memcpy(&first_eight, &writers_[registers.first], sizeof(first_eight));
    if (registers.count < 8 && (first_eight & ~(~uint64_t{0} << 8 * registers.count)) == 0) return;
    for (uint32_t number = registers.first; number < registers.end(); ++number) {
      if (writers_[number] != 0) refuse(number, std::nullopt);
    }
  }

  // A barrier has two halves, which gfx12 has separate instructions for.
  void signal_barrier();
  void await_barrier();

  bool has_pending_registers() const { return pending_registers_ != 0; }

  // Notes a matrix instruction or a `v_dot2`, which the loads that are now in flight overlap.
  void note_product() { ++products_; }

 private:
  struct InFlight : Request {
    uint32_t products_at_issue;
  };

  // No counter has more than six bits, and a wave stalls rather than let one overflow.
  static constexpr uint32_t kCapacity = 64;

  struct Queue {
    InFlight ring[kCapacity];
    uint32_t retired = 0, issued = 0;

    uint32_t size() const { return issued - retired; }
    InFlight& oldest() { return ring[retired % kCapacity]; }
    const InFlight& operator[](uint32_t age) const { return ring[(retired + age) % kCapacity]; }
  };

  // Fails, unless the register's only writers are requests of `in_order`.
  void refuse(uint32_t number, std::optional<Counter> in_order) const;
  void count_round_trip();
  void retire_oldest(Counter counter);

  Counts& counts_;
  Queue queues_[kCounterCount];
  uint8_t writers_[kRegisterCount + sizeof(uint64_t)] = {};  // `check` reads eight at a time.
  uint32_t pending_registers_ = 0;
  bool has_signaled_ = false;
  uint32_t products_ = 0;
  uint32_t loads_in_trips_ = 0;  // How many had been issued when the last round trip began.
};

}  // namespace opkiln::interpreter
