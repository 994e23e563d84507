// The table of block shapes, by architecture and by the height of a typical group.
#pragma once

#include "kernels/portable/tile/arithmetic.h"

namespace opkiln::grouped {

// With short or medium groups the time is that of reading the weights, so those blocks are small,
// and many have loads in flight. Tall groups are limited by the matrix cores.
enum Height { kShort, kMedium, kTall };

struct Tiling {
  uint32_t warps_down, warps_across;
  uint32_t tiles_down, tiles_across;  // A warp's share of the output.
  uint32_t step;                      // The depth that is staged at a time.
  uint32_t stages;                    // With more than two, the main loop is ring_loop.h's.
  uint32_t occupancy;                 // The warps on each SIMD that the registers must allow.
};

// clang-format off
//                                      kShort                   kMedium                 kTall
#if OPKILN_HAS_LARGE_SHARED_MEMORY
// These were tuned on Hopper. A few tokens make so few blocks that each must have many loads in
// flight. Tall groups reach the GPU's power limit, and a wide block spends less of it on the cache.
constexpr Tiling kWithMatrixCores[] = {{1, 4, 1, 1, 128, 4, 2}, {1, 4, 4, 2, 64, 2, 4}, {2, 4, 4, 4, 64, 4, 2}};
#elif OPKILN_HAS_ASYNC_COPY
// A block must fit in 99 KiB.
constexpr Tiling kWithMatrixCores[] = {{1, 4, 1, 1, 128, 4, 2}, {1, 4, 4, 2, 64, 2, 4}, {2, 2, 4, 4, 64, 3, 2}};
#elif OPKILN_HAS_MFMA
// CDNA's compute unit has 64 KiB of LDS, so two blocks must fit in that.
constexpr Tiling kWithMatrixCores[] = {{1, 4, 1, 1, 128, 1, 2}, {1, 4, 4, 2, 64, 1, 2}, {2, 2, 4, 4, 32, 1, 2}};
#else
// In 32 lanes a tile takes twice the registers, and the next step's loads wait in them too.
constexpr Tiling kWithMatrixCores[] = {{1, 4, 1, 1, 128, 1, 2}, {2, 4, 2, 2, 64, 1, 2}, {4, 2, 2, 4, 64, 1, 2}};
#endif
// Short steps and few tiles keep the unrolled FMAs within the instruction cache.
constexpr Tiling kWithArithmetic[]  = {{1, 4, 1, 1,  64, 1, 2}, {2, 2, 2, 2, 32, 1, 2}, {4, 2, 2, 2, 32, 1, 2}};
// clang-format on

// One kernel: a tiling, for elements of type T.
template <typename Element, Height kHeight>
struct Variant {
  using T = Element;
  static constexpr Tiling kTiling =
      (tile::detail::kHasInstruction<T> ? kWithMatrixCores : kWithArithmetic)[kHeight];
  static constexpr uint32_t kWarpsDown = kTiling.warps_down, kWarpsAcross = kTiling.warps_across,
                            kM = kTiling.tiles_down, kN = kTiling.tiles_across,
                            kStep = kTiling.step, kStages = kTiling.stages,
                            kOccupancy = kTiling.occupancy;

  static constexpr uint32_t kThreads = kWarpsDown * kWarpsAcross * kWaveSize;
  static constexpr uint32_t kRows = kWarpsDown * kM * tile::kSize;
  static constexpr uint32_t kColumns = kWarpsAcross * kN * tile::kSize;
  static constexpr uint32_t kK = kStep / tile::kSize;
};

}  // namespace opkiln::grouped
