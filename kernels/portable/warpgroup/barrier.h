// Asynchronous barriers, and the ring of buffers that they guard between a producer and its
// consumers. Only for GPUs with OPKILN_HAS_ASYNC_BARRIERS.
#pragma once

#include "kernels/portable/warpgroup/warpgroup.h"

namespace opkiln::warpgroup {

// A barrier in shared memory at which arriving and waiting are apart, so that a warp waits only for
// what it needs, and as late as it can. The whole warp calls arrive() and wait().
class Barrier {
 public:
  // One thread calls this, and then publish_stores(), before a barrier of the block.
  OPKILN_DEVICE void init(uint32_t warps) { vendor::init_barrier(&word_, warps); }

  OPKILN_DEVICE void arrive() {
    vendor::warp_barrier();
    if (vendor::is_elected()) vendor::arrive(&word_);
  }

  // Arrives, and has one lane call `start(word)`, whose copies must bring just so many bytes.
  template <typename Start>
  OPKILN_DEVICE void arrive_with_copies(uint32_t bytes, Start start) {
    vendor::warp_barrier();
    if (!vendor::is_elected()) return;
    vendor::arrive_expecting(&word_, bytes);
    start(&word_);
  }

  // Waits for the end of a phase, which must be the present one or the one before. They count from
  // zero, and only the lowest bit matters.
  OPKILN_DEVICE void wait(uint32_t phase) { vendor::wait_for_phase(&word_, phase % 2); }

 private:
  uint64_t word_;
};

// The barriers of kSlots buffers, which one warp fills in turn and others read in the same order.
template <uint32_t kSlots>
class Ring {
 public:
  // Where a warp is in the ring. It keeps this in its registers.
  struct Cursor {
    uint32_t slot = 0, lap = 0;

    OPKILN_DEVICE void advance() {
      if (++slot == kSlots) slot = 0, lap ^= 1;
    }
  };

  OPKILN_DEVICE void init(uint32_t reading_warps) {
    for (Barrier& each : full_) each.init(1);
    for (Barrier& each : empty_) each.init(reading_warps);
  }

  // Waits until nobody reads the slot, and returns the barrier at which to arrive once it is full.
  // A new barrier takes the phase before its first for ended, so the first lap does not wait.
  OPKILN_DEVICE Barrier& claim(Cursor at) {
    empty_[at.slot].wait(at.lap ^ 1);
    return full_[at.slot];
  }

  OPKILN_DEVICE void await(Cursor at) { full_[at.slot].wait(at.lap); }
  OPKILN_DEVICE void release(Cursor at) { empty_[at.slot].arrive(); }

 private:
  Barrier full_[kSlots], empty_[kSlots];
};

}  // namespace opkiln::warpgroup
