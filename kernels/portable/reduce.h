// Warp and block all-reduce: every thread receives the result. The order of the operations is
// fixed, so results are bitwise deterministic.
#pragma once

#include "kernels/portable/lanes.h"
#include "kernels/portable/vector.h"

namespace opkiln {

struct Sum {
  template <typename T>
  OPKILN_DEVICE T operator()(T a, T b) const {
    return a + b;
  }

  template <typename T, uint32_t kWidth>
  OPKILN_DEVICE Vector<T, kWidth> operator()(Vector<T, kWidth> a, Vector<T, kWidth> b) const {
#pragma unroll
    for (uint32_t i = 0; i < kWidth; ++i) a.elements[i] += b.elements[i];
    return a;
  }
};

struct Max {
  OPKILN_DEVICE float operator()(float a, float b) const { return vendor::max(a, b); }
};

// Reduces over the warp with butterfly shuffles. `combine` must be commutative, so that both lanes
// of each pair get the same bits.
template <typename T, typename Combine>
OPKILN_DEVICE T wave_reduce(T value, Combine combine) {
#pragma unroll
  for (uint32_t mask = kWaveSize / 2; mask > 0; mask /= 2) {
    value = combine(value, shuffle_xor(value, mask));
  }
  return value;
}

// Reduces over a block of kThreads: first in each warp, and then over the warps through shared
// memory. Every thread of the block must call it.
template <uint32_t kThreads, typename T, typename Combine>
OPKILN_DEVICE T block_reduce(T value, Combine combine) {
  static_assert(kThreads % 64 == 0, "a block must be whole waves on every architecture");
  constexpr uint32_t kWaves = kBlockSize<kThreads> / kWaveSize;
  struct Partials {
    T of_wave[kWaves];
  };
  Partials& partials = shared<Partials>();

  value = wave_reduce(value, combine);
  block_barrier();  // An earlier call's partials may still have readers.
  if (lane_index() == 0) partials.of_wave[wave_index()] = value;
  block_barrier();
  value = partials.of_wave[0];
#pragma unroll
  for (uint32_t wave = 1; wave < kWaves; ++wave) value = combine(value, partials.of_wave[wave]);
  return value;
}

}  // namespace opkiln
