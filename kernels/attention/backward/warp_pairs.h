// How the warps of fused.h share their work, and hand each other the scores' gradient.
//
// A warp that sums both gradients of a large head has registers for just one strip of keys. Each
// fragment that it reads then feeds a single MMA, and shared memory cannot keep up. So two warps
// may take two strips together. One computes the weights and sums the values' gradient, and the
// other computes the scores' gradient and sums the keys'. That takes a third fewer reads.
// The price is a barrier, and that the weights are rounded before they multiply their gradient.
#pragma once

#include "kernels/attention/backward/two_passes.h"

namespace opkiln::attention {

// A step's weights, or their scores' gradient, for the whole panel.
template <typename V>
struct SharedScores {
  tile::Swizzled<V::kPanel, V::kStep> matrix;

  // Rounds and stores the warp's rows of the columns from `first` on.
  OPKILN_DEVICE void store(uint32_t first, const Block<V>& block) {
    const auto operand = rounded<V>(block);
    for_each<V::kStrips, V::kTiles>([&](Element i) {
      if (i.c % tile::kRun != 0) return;
      const uint32_t word = operand.tiles[i.m][i.n][(i.r * tile::kColumns + i.c) / 2];
      store_shared(word_of(first, i), tile::Words<2>{word});
    });
  }

  OPKILN_DEVICE float load(uint32_t first, Element i) {
    return widen(bit_cast<Vector<typename V::T, 2>>(load_shared<1>(word_of(first, i))))[i.c % 2];
  }

 private:
  OPKILN_DEVICE uint32_t* word_of(uint32_t first, Element i) {
    return matrix.at({i.m * tile::kSize + i.r * tile::kChunk,
                      i.n * tile::kSize + i.c / tile::kRun * tile::kChunk},
                     {tile::row(0), tile::column(0)}, {top_in_panel<V>(), first});
  }
};

// One warp's half of a KeyRows. Warps w and w + 4 have the same rows, and the same scheduler, which
// finds MMAs in one while the other is at its exponentials.
template <typename V>
class PairedRows {
  static_assert(V::kWarps == 8 && V::kInShared == 2);

 public:
  OPKILN_DEVICE PairedRows(const HeldInShared<V>& key, const HeldInShared<V>& value)
      : held_{is_weigher() ? key.panel : value.panel, key.top} {}

  // Adds the stage's queries from `first` on, and leaves the gradient of their scores in `shared`.
  // The weights pass through the same words on their way. The whole block must call it.
  OPKILN_DEVICE void add(const Scores<V>& scores, const typename QueryStream<V>::Stage& stage,
                         Step step, uint32_t first, SharedScores<V>& shared) {
    const auto softmax_of = stage.softmax.columns_from(first);
    const bool weighs = is_weigher(), sees_any = scores.has_any(step);
    Block<V> block = {};  // The weigher's weights, or the other's gradients.
    if (sees_any) {
      if (!weighs) update(block, [&](Element i, float) { return -softmax_of(i).delta; });
      add_dots<V>(block, held_, weighs ? stage.query : stage.output_grad, first);
      if (weighs)
        weigh_again<kLift>(block, scores, step, stage.softmax.has_huge_peak(), softmax_of);
    }
    if (weighs) shared.store(first, block);
    block_barrier();  // The weights have arrived.
    if (!sees_any) return;
    if (!weighs) {
      update(block, [&](Element i, float grad) { return grad * kDrop * shared.load(first, i); });
      shared.store(first, block);
    }
    add_weighted<V>(sums_, block, weighs ? stage.output_grad : stage.query, first, 0);
  }

  OPKILN_DEVICE void store(const Attention& job, const Place& place) const {
    store_sums<V>(key_rows<V>(is_weigher() ? job.value_grad : job.key_grad, place), place, sums_,
                  is_weigher() ? kDrop : job.scale);
  }

 private:
  // Small weights would be subnormal in fp16, so they travel times 2^kLift.
  static constexpr uint32_t kLift = kIsSame<typename V::T, Half> ? 14 : 0;
  static constexpr float kDrop = 1.0f / (1 << kLift);

  OPKILN_DEVICE static bool is_weigher() { return uniform_wave_index() >= V::kWarps / 2; }

  const HeldInShared<V> held_;  // The keys in the weigher, and the values in the other.
  Sums<V> sums_ = {};
};

}  // namespace opkiln::attention
