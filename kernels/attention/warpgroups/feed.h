// The shared memory through which a block's producer feeds its consumers, and their side of it.
//
// Four rings pass through it. One has the places that the block takes, and one their panels. Two
// have the steps: the keys and the values or, in a pass by keys, the queries and the output's
// gradient. They are apart so that a step's first operand is free as soon as its GEMM is done.
#pragma once

#include "kernels/attention/streams.h"
#include "kernels/attention/warpgroups/tiling.h"
#include "kernels/portable/warpgroup/barrier.h"

namespace opkiln::attention::warpgroups {

using warpgroup::Cursor;
using warpgroup::finish_gemms_but;
using warpgroup::kEachLane;
using warpgroup::kOneLane;
using warpgroup::Ring;
using warpgroup::start_adding;
using warpgroup::start_gemm;

// A place, and the steps that each of its heads takes.
struct alignas(16) Task {
  static constexpr uint32_t kNone = ~0u;  // As `steps`, it says that the block is done.

  Place place;
  uint32_t steps;
  uint32_t left = 0;  // Where they all are, in a pass that stays at one square.
};

OPKILN_DEVICE Place later_head(Place place, uint32_t heads) {
  place.head += heads;
  return place;
}

template <typename V>
struct Feed {
  using Panel = warpgroup::Operand<V::kPanel, V::kSize>;
  using Stage = warpgroup::Operand<V::kStep, V::kSize>;
  static constexpr uint32_t kTasks = 2, kInPanel = V::kIsForward ? 1 : 2;

  // What comes with a step's first operand.
  struct Note {
    Optional<!V::kIsByKey, StagedFloats<V>> key_bias;
    Optional<V::kIsByKey, StagedSoftmax<V>> softmax;
    Step step;
  };

  Vector<Vector<Panel, kInPanel>, V::kPanels> panels;
  Vector<Stage, V::kStages> firsts, seconds;
  Vector<Note, V::kStages> notes;
  Vector<Task, kTasks> tasks;

  Ring<kTasks, kEachLane> task_ring;
  Ring<V::kPanels> panel_ring;
  Ring<V::kStages, kEachLane> first_ring;
  Ring<V::kStages> second_ring;

  // The whole block calls this first.
  OPKILN_DEVICE void init() {
    if (thread_index() == 0) {
      task_ring.init(V::kWarps);
      panel_ring.init(V::kWarps);
      first_ring.init(V::kWarps);
      second_ring.init(V::kWarps);
      vendor::publish_stores();
    }
    block_barrier();
  }
};

// One consuming warp's way round a ring.
template <typename Slot, uint32_t kSlots, warpgroup::Arrivals kArrivals = kOneLane>
class Reader {
 public:
  OPKILN_DEVICE Reader(Ring<kSlots, kArrivals>& ring, const Vector<Slot, kSlots>& slots)
      : ring_(ring), slots_(slots) {}

  OPKILN_DEVICE const Slot& await() const {
    ring_.await(at_);
    return get();
  }
  OPKILN_DEVICE const Slot& get() const { return slots_[slot()]; }
  OPKILN_DEVICE uint32_t slot() const { return at_.slot; }

  // Gives the slot back to the producer, and moves on to the next.
  OPKILN_DEVICE void release() {
    ring_.release(at_);
    at_.advance();
  }

 private:
  Ring<kSlots, kArrivals>& ring_;
  const Vector<Slot, kSlots>& slots_;
  Cursor<kSlots> at_;
};

// One consuming warp's way round them all.
template <typename V>
class Consumer {
  using F = Feed<V>;

 public:
  Reader<Vector<typename F::Panel, F::kInPanel>, V::kPanels> panels;
  Reader<typename F::Stage, V::kStages, kEachLane> firsts;
  Reader<typename F::Stage, V::kStages> seconds;

  OPKILN_DEVICE explicit Consumer(F& feed)
      : panels(feed.panel_ring, feed.panels),
        firsts(feed.first_ring, feed.firsts),
        seconds(feed.second_ring, feed.seconds),
        tasks_(feed.task_ring, feed.tasks),
        feed_(feed) {}

  // Calls `work(task, steps)` for each task. The task stays in shared memory, so that it takes no
  // registers during the main loop. An epilogue takes a copy of its place, or it would read that
  // again after each store. A task with no steps has no panel.
  template <typename Work>
  OPKILN_DEVICE void for_each_task(Work work) {
#pragma unroll 1
    while (true) {
      const Task& task = tasks_.await();
      const uint32_t steps = uniform(task.steps);
      if (steps == Task::kNone) return;
      work(task, steps);
      tasks_.release();
    }
  }

  // These two are of the first operand that has been awaited, until that is released.
  OPKILN_DEVICE const typename F::Note& note() const { return feed_.notes[firsts.slot()]; }
  OPKILN_DEVICE Step step() const {
    const Step step = note().step;
    if constexpr (!V::kHasLayouts) return step;
    return {step.left, step.tiles >> top_in_panel<V>() / tile::kSize * kStretchTiles};
  }

  // The warpgroup's first row in the panel. The producer's warps count in top_in_panel(), so it is
  // the last consumer that has the first rows.
  OPKILN_DEVICE static uint32_t top() { return top_in_panel<V>() & -warpgroup::kRows; }

 private:
  Reader<Task, F::kTasks, kEachLane> tasks_;
  const F& feed_;
};

}  // namespace opkiln::attention::warpgroups
