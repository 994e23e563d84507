// The one table of tile shapes, by architecture, pass and head size. The host reads what it needs
// of it as each kernel's geometry.
#pragma once

#include "kernels/portable/tile/layout.h"

namespace opkiln::attention {

// These are the rows of the table.
enum Pass {
  kForward,
  kCachedForward,
  kQueryGrads,
  kKeyGrads,
  kPairGrads,
  // The rest are plain. They have windows, packed sequences, grouped heads and sinks, and the first
  // three need a layout.
  kSparseForward,
  kSparseQueryGrads,
  kSparseKeyGrads,
  kPlainForward,
  kPlainGrads,
};

// A block takes a panel of rows of the scores, and walks along their columns a step at a time.
struct Tiling {
  uint32_t warps;
  uint32_t strips;     // The tiles of rows that each warp takes.
  uint32_t step;       // The columns that are staged at a time.
  uint32_t tiles;      // The tiles of those columns whose scores are in registers at a time.
  uint32_t parts;      // The blocks that share a panel, each with its own columns of the sums.
  uint32_t in_shared;  // How many of the panel's own operands are in shared memory, not registers.
  uint32_t occupancy;  // The warps on each SIMD that the registers must allow.
};

// CDNA 1 gives half of a warp's registers to accumulators, which leaves no room for a second strip.
constexpr uint32_t kCdnaStrips = OPKILN_HAS_MFMA_BF16_1K ? 2 : 1;

// clang-format off
constexpr Tiling kTilings[][5] = {
//                          Heads of 16             32                      64                      128                     256
#if OPKILN_HAS_ASYNC_COPY
// NVIDIA from Ampere on has two stages. These were tuned on Hopper. A warp with one strip is limited
// by shared memory's bandwidth, so it gets two wherever the registers allow.
  /* kForward          */ {{4, 2, 64, 2, 1, 1, 4}, {4, 2, 64, 2, 1, 1, 3}, {4, 1, 64, 4, 1, 0, 3}, {4, 2, 32, 2, 1, 1, 2}, {4, 1, 32, 2, 1, 1, 2}},
  /* kCachedForward    */ {{},                     {},                     {4, 1, 64, 4, 1, 0, 3}, {2, 1, 64, 4, 1, 1, 2}, {4, 1, 32, 2, 1, 1, 2}},
  /* kQueryGrads       */ {{4, 2, 64, 1, 1, 2, 4}, {4, 2, 64, 1, 1, 0, 3}, {4, 1, 64, 2, 1, 0, 3}, {4, 1, 64, 4, 1, 1, 2}, {4, 1, 16, 1, 1, 2, 2}},
  /* kKeyGrads         */ {{4, 2, 64, 1, 1, 0, 4}, {4, 2, 64, 2, 1, 2, 2}, {4, 1, 64, 2, 1, 0, 3}, {4, 1, 32, 2, 1, 2, 2}, {4, 1, 16, 1, 2, 2, 2}},
  /* kPairGrads        */ {{4, 1, 64, 4, 1, 0, 3}, {4, 1, 64, 2, 1, 0, 3}, {4, 1, 32, 2, 1, 0, 3}},
  /* kSparseForward    */ {{},                     {},                     {2, 2, 64, 4, 1, 0, 2}, {2, 2, 32, 2, 1, 1, 2}},
  /* kSparseQueryGrads */ {{},                     {},                     {2, 2, 64, 4, 1, 2, 2}},
  /* kSparseKeyGrads   */ {{},                     {},                     {2, 2, 64, 2, 1, 2, 2}},
#if OPKILN_HAS_LARGE_SHARED_MEMORY
  /* kPlainForward     */ {{},                     {},                     {4, 2, 64, 4, 1, 0, 2}, {4, 2, 64, 2, 1, 1, 2}},
  /* kPlainGrads       */ {{},                     {},                     {4, 2, 64, 2, 1, 2, 2}, {8, 2, 64, 4, 1, 2, 2}},
#else
  /* kPlainForward     */ {{},                     {},                     {4, 2, 64, 4, 1, 0, 2}, {4, 2, 32, 2, 1, 1, 2}},
  /* kPlainGrads       */ {{},                     {},                     {4, 2, 32, 2, 1, 2, 2}, {8, 1, 32, 2, 1, 1, 2}},
#endif
#elif OPKILN_HAS_MFMA
// CDNA's compute unit has 64 KiB of LDS, so two blocks must fit in that.
  /* kForward          */ {{4, 2, 64, 2, 1, 0, 2}, {4, 2, 64, 2, 1, 0, 2}, {8 / kCdnaStrips, kCdnaStrips, 64, 2, 1, 0, 2}, {8 / kCdnaStrips, kCdnaStrips, 32, 2, 1, 0, 2}, {4, 1, 16, 1, 1, 0, 2}},
  /* kCachedForward    */ {{},                     {},                     {4, 1, 64, 2, 1, 0, 2}, {4, 1, 32, 2, 1, 0, 2}, {4, 1, 16, 1, 1, 0, 2}},
  /* kQueryGrads       */ {{4, 1, 64, 2, 1, 0, 2}, {4, 1, 64, 2, 1, 0, 2}, {4, 1, 64, 2, 1, 0, 2}, {4, 1, 32, 2, 1, 0, 2}, {4, 1, 16, 1, 1, 0, 2}},
  /* kKeyGrads         */ {{4, 1, 64, 2, 1, 0, 2}, {4, 1, 64, 2, 1, 0, 2}, {4, 1, 32, 2, 1, 0, 2}, {4, 1, 16, 1, 1, 0, 2}, {4, 1, 16, 1, 2, 0, 2}},
  /* kPairGrads        */ {{4, 1, 64, 2, 1, 0, 2}, {4, 1, 64, 2, 1, 0, 2}, {4, 1, 32, 2, 1, 0, 2}},
#elif OPKILN_WAVE_SIZE == 64
// Vega has no matrix cores. One tile of scores at a time keeps its unrolled products short.
  /* kForward          */ {{4, 1, 64, 1, 1, 0, 1}, {4, 1, 64, 1, 1, 0, 1}, {4, 1, 64, 1, 1, 0, 1}, {4, 1, 32, 1, 1, 0, 1}, {4, 1, 16, 1, 1, 0, 1}},
  /* kCachedForward    */ {{},                     {},                     {4, 1, 64, 1, 1, 0, 1}, {4, 1, 32, 1, 1, 0, 1}, {4, 1, 16, 1, 1, 0, 1}},
  /* kQueryGrads       */ {{4, 1, 64, 1, 1, 0, 1}, {4, 1, 64, 1, 1, 0, 1}, {4, 1, 64, 1, 1, 0, 1}, {4, 1, 32, 1, 1, 0, 1}, {4, 1, 16, 1, 1, 0, 1}},
  /* kKeyGrads         */ {{4, 1, 64, 1, 1, 0, 1}, {4, 1, 64, 1, 1, 0, 1}, {4, 1, 32, 1, 1, 0, 1}, {4, 1, 16, 1, 1, 0, 1}, {4, 1, 16, 1, 2, 0, 1}},
  /* kPairGrads        */ {{4, 1, 64, 2, 1, 0, 1}, {4, 1, 64, 2, 1, 0, 1}, {4, 1, 32, 2, 1, 0, 1}},
#elif OPKILN_HAS_WMMA_GFX11 || OPKILN_HAS_WMMA_GFX12
// A tile takes twice as many registers in 32 lanes. Eight warps share the staging, to spare some.
  /* kForward          */ {{8, 1, 64, 2, 1, 0, 2}, {8, 1, 64, 2, 1, 0, 2}, {8, 1, 64, 2, 1, 0, 2}, {8, 1, 32, 2, 1, 0, 2}, {4, 1, 16, 1, 1, 1, 1}},
  /* kCachedForward    */ {{},                     {},                     {4, 1, 64, 2, 1, 0, 1}, {4, 1, 32, 2, 1, 0, 1}, {4, 1, 16, 1, 1, 1, 1}},
  /* kQueryGrads       */ {{8, 1, 64, 2, 1, 0, 2}, {8, 1, 64, 2, 1, 0, 2}, {8, 1, 64, 1, 1, 0, 2}, {8, 1, 32, 1, 1, 0, 2}, {4, 1, 16, 1, 2, 1, 1}},
  /* kKeyGrads         */ {{8, 1, 64, 2, 1, 0, 2}, {8, 1, 64, 2, 1, 0, 2}, {8, 1, 32, 1, 1, 0, 2}, {8, 1, 16, 1, 1, 1, 1}, {4, 1, 16, 1, 4, 1, 1}},
  /* kPairGrads        */ {{4, 1, 64, 2, 1, 0, 1}, {4, 1, 64, 2, 1, 0, 1}, {4, 1, 32, 2, 1, 0, 1}},
#else
// RDNA 1 and 2 multiply without matrix cores, and so do Volta and Turing in bf16.
  /* kForward          */ {{4, 1, 64, 1, 1, 0, 1}, {4, 1, 64, 1, 1, 0, 1}, {4, 1, 32, 1, 1, 0, 1}, {4, 1, 32, 1, 1, 0, 1}, {4, 1, 16, 1, 1, 1, 1}},
  /* kCachedForward    */ {{},                     {},                     {4, 1, 64, 1, 1, 0, 1}, {4, 1, 32, 1, 1, 0, 1}, {4, 1, 16, 1, 1, 1, 1}},
  /* kQueryGrads       */ {{4, 1, 64, 1, 1, 0, 1}, {4, 1, 64, 1, 1, 0, 1}, {4, 1, 32, 1, 1, 0, 1}, {4, 1, 16, 1, 1, 0, 1}, {4, 1, 16, 1, 2, 1, 1}},
  /* kKeyGrads         */ {{4, 1, 64, 1, 1, 0, 1}, {4, 1, 64, 1, 1, 0, 1}, {4, 1, 32, 1, 1, 0, 1}, {4, 1, 16, 1, 1, 2, 1}, {4, 1, 16, 1, 4, 1, 1}},
  /* kPairGrads        */ {{4, 1, 64, 2, 1, 0, 1}, {4, 1, 64, 2, 1, 0, 1}, {4, 1, 32, 2, 1, 0, 1}},
#endif
};
// clang-format on

template <uint32_t kHeadSize>
constexpr uint32_t kColumnFor =
    (kHeadSize > 16) + (kHeadSize > 32) + (kHeadSize > 64) + (kHeadSize > 128);

// One kernel: a pass, for elements of type T and heads of up to kHeadSize.
template <typename Element, Pass kPass, uint32_t kHeadSize,
          Tiling kTiling = kTilings[kPass][kColumnFor<kHeadSize>]>
struct Variant {
  using T = Element;
  static constexpr bool kIsPlain = kPass >= kSparseForward;
  static constexpr bool kIsCached = kPass == kCachedForward;
  static constexpr bool kIsForward =
      kPass == kForward || kPass == kPlainForward || kPass == kSparseForward || kIsCached;
  static constexpr bool kIsGeneral = !kIsPlain && !kIsCached;
  static constexpr bool kHasLayouts = kIsGeneral || (kIsPlain && kPass < kPlainForward);
  static constexpr bool kIsByKey =
      kPass == kKeyGrads || kPass == kSparseKeyGrads || kPass == kPlainGrads;  // The rows are keys.
  static constexpr bool kIsByPair = kPass == kPairGrads;
  static constexpr bool kIsFused = kPass == kPlainGrads;
  // With no dropout in between, a GEMM's sums can start from -delta, which saves a subtraction.
  static constexpr bool kStartsFromDelta = kIsPlain && kIsByKey;
  static constexpr bool kHasOnlyBiases =
      false;  // Whether it lacks a general pass's other features.
  static constexpr bool kRunsEmptyWarps =
      false;  // Whether a warp with no rows takes the steps too.

  static constexpr uint32_t kDepth = kHeadSize / tile::kSize;
  static constexpr uint32_t kWarps = kTiling.warps, kStrips = kTiling.strips, kStep = kTiling.step,
                            kTiles = kTiling.tiles, kParts = kTiling.parts,
                            kInShared = kTiling.in_shared, kOccupancy = kTiling.occupancy;

  // Where a warp's registers cannot hold both sums, two warps share its rows and take one each.
  static constexpr bool kIsPaired = kIsFused && kStrips * kDepth > 8;

  // Whether the softmax guesses. The edges of a band allow no guess, and it slows them down.
  static constexpr bool kGuesses = kPass == kSparseForward && kTiles == 4;

  static constexpr uint32_t kThreads = kWarps * kWaveSize;
  static constexpr uint32_t kRowsInWarp = kStrips * tile::kSize;
  static constexpr uint32_t kPanel = (kIsPaired ? kWarps / 2 : kWarps) * kRowsInWarp;
  static constexpr uint32_t kSums = kDepth / kParts;  // A block's tiles of columns of the sums.

  // On RDNA, clang hoists a GEMM's reads until registers spill. The other warps hide their latency.
  static constexpr bool kIsCrowded = kIsByKey && kDepth == 8;
  static constexpr uint32_t kReadAhead = OPKILN_HAS_WMMA_GFX11   ? 2 - kIsCrowded
                                         : OPKILN_HAS_WMMA_GFX12 ? 4 - 2 * kIsCrowded
                                                                 : 0;
};

}  // namespace opkiln::attention
