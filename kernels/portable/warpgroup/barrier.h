// Asynchronous barriers, and the ring of buffers that they guard between a producer and its
// consumers. Only for GPUs with OPKILN_HAS_ASYNC_BARRIERS.
#pragma once

#include "kernels/portable/warpgroup/warpgroup.h"

namespace opkiln::warpgroup {

// Who arrives for a warp. Each arrival takes a cycle of shared memory, so one lane is cheaper. But
// compute-sanitizer follows a lane's ordinary loads and stores only through its own arrival.
enum Arrivals { kOneLane, kEachLane };

// A barrier in shared memory at which arriving and waiting are apart, so that a warp waits only for
// what it needs, and as late as it can. The whole warp calls arrive() and wait().
template <Arrivals kArrivals = kOneLane>
class Barrier {
 public:
  // One thread calls this, and then publish_stores(), before a barrier of the block.
  OPKILN_DEVICE void init(uint32_t warps) {
    vendor::init_barrier(&word_, kArrivals == kEachLane ? warps * kWaveSize : warps);
  }

  OPKILN_DEVICE void arrive() {
    vendor::warp_barrier();
    if (kArrivals == kEachLane || vendor::is_elected()) vendor::arrive(&word_);
  }

  // Arrives, and has one lane call `start(word)`, whose copies must bring just so many bytes.
  template <typename Start>
  OPKILN_DEVICE void arrive_with_copies(uint32_t bytes, Start start) {
    vendor::warp_barrier();
    if (vendor::is_elected()) {
      vendor::arrive_expecting(&word_, bytes);
      start(&word_);
    } else if (kArrivals == kEachLane) {
      vendor::arrive(&word_);
    }
  }

  // Waits for the end of a phase, which must be the present one or the one before. They count from
  // zero, and only the lowest bit matters.
  OPKILN_DEVICE void wait(uint32_t phase) { vendor::wait_for_phase(&word_, phase % 2); }

 private:
  uint64_t word_;
};

// Where a warp is in a ring. It keeps this in its registers.
template <uint32_t kSlots>
struct Cursor {
  uint32_t slot = 0, lap = 0;

  OPKILN_DEVICE void advance() {
    if (++slot == kSlots) slot = 0, lap ^= 1;
  }
};

// The barriers of kSlots buffers, which one warp fills in turn and others read in the same order.
template <uint32_t kSlots, Arrivals kArrivals = kOneLane>
class Ring {
 public:
  OPKILN_DEVICE void init(uint32_t reading_warps) {
    for (auto& each : full_) each.init(1);
    for (auto& each : empty_) each.init(reading_warps);
  }

  // Waits until nobody reads the slot, and returns the barrier at which to arrive once it is full.
  // A new barrier takes the phase before its first for ended, so the first lap does not wait.
  OPKILN_DEVICE Barrier<kArrivals>& claim(Cursor<kSlots> at) {
    empty_[at.slot].wait(at.lap ^ 1);
    return full_[at.slot];
  }

  OPKILN_DEVICE void await(Cursor<kSlots> at) { full_[at.slot].wait(at.lap); }
  OPKILN_DEVICE void release(Cursor<kSlots> at) { empty_[at.slot].arrive(); }

 private:
  Barrier<kArrivals> full_[kSlots], empty_[kSlots];
};

}  // namespace opkiln::warpgroup
