// The tile shapes of the passes that run on warpgroups, as tuned on an H200.
#pragma once

#include "kernels/attention/tiling.h"
#include "kernels/portable/warpgroup/gemm.h"

namespace opkiln::attention::warpgroups {

struct Tiling {
  uint32_t consumers;  // The warpgroups that multiply. Each takes 64 of the panel's rows.
  uint32_t step;       // The columns that are staged, and whose scores are in registers, at a time.
  uint32_t stages;     // The steps that shared memory holds.
  uint32_t panels;     // The panels that it holds. With two, the next arrives during this one.
  uint32_t blocks;     // The blocks that share a multiprocessor.
};

// The rows are those of Pass. A block-sparse panel is one block of the layout high, because its
// neighbours visit other columns. The general forward pass for heads of 64 spills a few words, and
// is still faster in three blocks than in two.
// clang-format off
constexpr Tiling kTilings[][4] = {
//                    Heads of 16  32                 64                 128
  /* kForward          */ {{},     {1, 64, 4, 2, 4},  {1, 64, 3, 2, 3},  {2, 64, 4, 2, 1}},
  /* kCachedForward    */ {},
  /* kQueryGrads       */ {{},     {1, 64, 4, 2, 3},  {1, 64, 4, 2, 2},  {2, 64, 4, 1, 1}},
  /* kKeyGrads         */ {{},     {2, 32, 4, 2, 2},  {1, 64, 4, 2, 2},  {2, 32, 4, 2, 1}},
  /* kPairGrads        */ {{},     {1, 64, 4, 4, 3}},
  /* kSparseForward    */ {{},     {},                {1, 64, 3, 2, 3},  {1, 64, 2, 2, 2}},
  /* kSparseQueryGrads */ {{},     {},                {1, 64, 2, 2, 3},  {1, 64, 2, 1, 2}},
  /* kSparseKeyGrads   */ {{},     {},                {1, 64, 4, 2, 2},  {1, 64, 2, 1, 2}},
  /* kPlainForward     */ {{},     {},                {1, 64, 3, 2, 3},  {2, 128, 2, 2, 1}},
  /* kPlainGrads       */ {{},     {},                {2, 128, 2, 2, 1}, {2, 64, 3, 1, 1}},
};
// clang-format on

// With heads of 64, the exponentials take as long as the GEMMs, and a fourth warp on each scheduler
// keeps both units busier. So tall a panel suits only long sequences.
constexpr Tiling kTallForward = {4, 64, 4, 2, 1};

// To the code that both loops share, each consuming warp is a warp with one strip.
template <Tiling kTiling>
constexpr attention::Tiling kByWarp = {
    kTiling.consumers * warpgroup::kWarps,   1, kTiling.step, kTiling.step / tile::kSize, 1, 0,
    (kTiling.consumers + 1) * kTiling.blocks};

template <typename T, Pass kPass, uint32_t kHeadSize,
          Tiling kTiling = kTilings[kPass][kColumnFor<kHeadSize>]>
struct Variant : attention::Variant<T, kPass, kHeadSize, kByWarp<kTiling>> {
  static constexpr uint32_t kSize = kHeadSize, kConsumers = kTiling.consumers,
                            kStages = kTiling.stages, kPanels = kTiling.panels,
                            kBlocks = kTiling.blocks;
  static constexpr uint32_t kThreads = (kConsumers + 1) * warpgroup::kThreads;
  static constexpr uint32_t kPanel = kConsumers * warpgroup::kRows;

  // Only the sparse passes take a layout.
  static constexpr bool kHasLayouts = kPass >= kSparseForward && kPass < kPlainForward;
  // Small heads are bound by the instructions of their scores, so they get only Evoformer's
  // features.
  static constexpr bool kHasOnlyBiases = kHeadSize <= 32;
  // A GEMM that starts from nothing need not wait for the deltas.
  static constexpr bool kStartsFromDelta = false;
  static constexpr bool kRunsEmptyWarps = true;  // A wgmma needs all four warps.
};

}  // namespace opkiln::attention::warpgroups
