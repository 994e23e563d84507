// The kernel that runs after the backward passes. It adds up the partial sums of both biases'
// gradients in a fixed order, and rounds each total once.
#pragma once

#include "kernels/attention/arguments.h"
#include "kernels/portable/floats.h"
#include "kernels/portable/lanes.h"

namespace opkiln::attention {

// A block takes kTotalsInBlock neighbouring totals. A thread's are a block's width apart, so the
// loads are coalesced whatever the alignment of a part.
constexpr uint32_t kAdders = 256, kTotalsInThread = 4, kTotalsInBlock = kAdders * kTotalsInThread;

OPKILN_DEVICE void add_up(const PartialSums& job, uint32_t block) {
  const uint64_t first = uint64_t{block} * kTotalsInBlock + thread_index();
  Vector<float, kTotalsInThread> totals = {};
#pragma unroll 8
  for (uint32_t part = 0; part < job.count; ++part) {
#pragma unroll
    for (uint32_t i = 0; i < kTotalsInThread; ++i) {
      // Past the end, a thread reads the first element. With no branch, many loads are in flight.
      const uint64_t at = first + i * kAdders < job.size ? first + i * kAdders : 0;
      totals[i] += load(job.parts + part * job.size + at);
    }
  }

  const auto store_as = [&]<typename T>(T* to) {
#pragma unroll
    for (uint32_t i = 0; i < kTotalsInThread; ++i) {
      const uint64_t at = first + i * kAdders;
      if (at < job.size) store(to + at, round_to<T>(totals[i]));
    }
  };
  if (job.dtype == kFloat32) return store_as(static_cast<float*>(job.total));
  if (job.dtype == kFloat16) return store_as(static_cast<Half*>(job.total));
  store_as(static_cast<BFloat16*>(job.total));
}

OPKILN_DEVICE void add_up(const AddUp& jobs) {
  if (block_index() < jobs.pair.blocks) return add_up(jobs.pair, block_index());
  add_up(jobs.mask, block_index() - jobs.pair.blocks);
}

}  // namespace opkiln::attention
