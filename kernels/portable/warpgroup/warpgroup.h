// Warpgroups, and the roles that a block gives them. Only for GPUs with OPKILN_HAS_WGMMA.
//
// A warpgroup is four neighbouring warps, one on each of a multiprocessor's schedulers. The first
// of a block is the producer, which starts copies. The others are consumers, which multiply.
#pragma once

#include "kernels/portable/uniform.h"

#if defined(OPKILN_MOCK_DEVICE)
#include "kernels/portable/warpgroup/mock.h"
#else
#include "kernels/portable/warpgroup/nvidia.h"
#endif

namespace opkiln::warpgroup {

constexpr uint32_t kWarps = 4, kThreads = kWarps * kWaveSize;

OPKILN_DEVICE uint32_t consumer_index() { return uniform_wave_index() / kWarps - 1; }

// Runs `produce` in the block's first warp, and `consume` in the kConsumers later warpgroups, which
// get all the registers that the producer can spare when kBlocks blocks share a multiprocessor.
//
// The launch must give each thread all the registers that its bounds allow, or the consumers would
// wait for theirs for ever. tests/ops/flash/choice_test.py checks that ptxas has.
template <uint32_t kConsumers, uint32_t kBlocks, typename Produce, typename Consume>
OPKILN_DEVICE void specialize(Produce produce, Consume consume) {
  // A scheduler has 512 registers for each lane, and deals them out in eights.
  constexpr uint32_t kInBlock = 512 / kBlocks / (kConsumers + 1) / 8 * 8 * (kConsumers + 1);
  constexpr uint32_t kForConsumer = (kInBlock - 32) / kConsumers / 8 * 8;
  static_assert(kForConsumer <= 256, "A thread can name no more.");
  if (const uint32_t warp = uniform_wave_index(); warp < kWarps) {
    vendor::give_up_registers<kInBlock - kConsumers * kForConsumer>();
    if (warp == 0) produce();
  } else {
    vendor::take_registers<kForConsumer>();
    consume();
  }
}

}  // namespace opkiln::warpgroup
