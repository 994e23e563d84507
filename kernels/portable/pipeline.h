// A software pipeline, in which a block computes on one stage of shared memory (LDS) while the next
// is on its way from global memory. For GPUs alone.
//
// With cp.async, the next stage goes straight to a second buffer. Elsewhere it waits in registers
// until the work is done, so one buffer is enough, and twice as many blocks fit in the LDS.
#pragma once

#include "kernels/portable/lanes.h"
#include "kernels/portable/shared_memory.h"

namespace opkiln {

constexpr uint32_t kStageCount = OPKILN_HAS_ASYNC_COPY ? 2 : 1;

template <typename Stage>
using Stages = Vector<Stage, kStageCount>;

// Runs `count` steps, which the whole block must agree on. What the block stored or started to copy
// beforehand is visible to it in every step. A barrier follows the last one.
//
//   plan()                    returns the next step. It may load from memory, so it is called
//                             up to two steps ahead, and so past the last one.
//   stream.fetch(stage, step) starts the step's loads, and returns those bound for registers.
//   stream.land(stage, loads) moves those to shared memory.
//   work(stage, step)         computes.
template <typename Stage, typename Stream, typename Plan, typename Work>
OPKILN_DEVICE void pipeline(Stages<Stage>& stages, uint32_t count, const Stream& stream, Plan plan,
                            Work work) {
  // With an early return instead, clang would keep the caller's accumulators twice.
  if (count > 0) {
    auto current = plan(), next = plan();
    auto loads = stream.fetch(stages[0], current);
#pragma unroll 1
    for (uint32_t i = 0; i < count; ++i) {
      Stage& stage = stages[i % kStageCount];
      if (kStageCount == 1) block_barrier();  // Nobody still reads the only buffer.
      stream.land(stage, loads);
      finish_copies();
      block_barrier();  // This stage has arrived, and nobody still reads the one before.
      if (i + 1 < count) loads = stream.fetch(stages[(i + 1) % kStageCount], next);
      const auto later = plan();
      work(stage, current);
      current = next;
      next = later;
    }
  }
  finish_copies();
  block_barrier();
}

}  // namespace opkiln
