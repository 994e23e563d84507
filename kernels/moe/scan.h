// Prefix sums of counts, over a warp or a block.
#pragma once

#include "kernels/portable/lanes.h"

namespace opkiln {

struct Scan {
  uint32_t before;  // The sum over the threads with a lower index.
  uint32_t total;   // The sum over all of them.
};

// After each butterfly shuffle, a lane has the total of twice as many neighbours. The upper half of
// those has the lower half before it. Every lane of the warp must call this.
OPKILN_DEVICE Scan wave_scan(uint32_t count) {
  Scan scan = {0, count};
#pragma unroll
  for (uint32_t mask = 1; mask < kWaveSize; mask *= 2) {
    const uint32_t other_half = shuffle_xor(scan.total, mask);
    scan.before += lane_index() & mask ? other_half : 0;
    scan.total += other_half;
  }
  return scan;
}

// Every thread of the block must call this.
template <uint32_t kThreads>
OPKILN_DEVICE Scan block_scan(uint32_t count) {
  struct Totals {
    uint32_t of_wave[kThreads / kWaveSize];
  }& totals = shared<Totals>();
  const Scan in_wave = wave_scan(count);
  block_barrier();  // An earlier call's totals may still have readers.
  if (lane_index() == 0) totals.of_wave[wave_index()] = in_wave.total;
  block_barrier();
  Scan scan = {in_wave.before, 0};
#pragma unroll
  for (uint32_t wave = 0; wave < kThreads / kWaveSize; ++wave) {
    scan.before += wave < wave_index() ? totals.of_wave[wave] : 0;
    scan.total += totals.of_wave[wave];
  }
  return scan;
}

}  // namespace opkiln
