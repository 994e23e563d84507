// The queries' gradient in a fused pass. It sums over all the panel's keys, so the consumers hand
// each other the scores' gradient, and each takes 64 queries and 64 columns.
#pragma once

#include "kernels/attention/backward/fused.h"
#include "kernels/attention/warpgroups/feed.h"

namespace opkiln::attention::warpgroups {

using QueryTerms = warpgroup::Strip<warpgroup::kRows / tile::kSize>;

// `step` counts all the steps of the block. Two buffers are enough: a consumer that has waited for
// the others' step n knows that they have finished with the buffer of step n - 1.
template <typename V>
class Exchange {
 public:
  // The whole block calls this before Feed::init(), whose barrier serves both.
  OPKILN_DEVICE void init() {
    if (thread_index() != 0) return;
    for (auto& each : stored_) each.init(V::kWarps);
  }

  OPKILN_DEVICE void store(uint32_t step,
                           const tile::InRegisters<typename V::T, 1, V::kTiles>& score_grads) {
    score_grads_[step % 2].store(top_in_panel<V>(), score_grads);
    stored_[step % 2].arrive();
  }

  OPKILN_DEVICE void start_terms(QueryTerms& terms, uint32_t step,
                                 const typename Feed<V>::Panel& keys) {
    stored_[step % 2].wait(step / 2);
    start_gemm<typename V::T, V::kPanel / tile::kSize>(terms, score_grads_[step % 2].down(top()),
                                                       keys.down(left()));
  }

  // The step began at query `first`. The sums end with the last 64 rows that have `queries`.
  OPKILN_DEVICE static void add_terms(QueryTerms& terms, const QuerySums<V>& sums, uint32_t first,
                                      uint32_t queries) {
    if (V::kStep > kSide && first + top() >= queries) return;
    sums.visit(terms, first + top() + top_in_panel<V>() % kSide, left() / tile::kSize,
               [](float* to, auto... four) { vendor::add_atomically(to, {four...}); });
  }

 private:
  static constexpr uint32_t kSide = warpgroup::kRows, kAcross = V::kSize / kSide;
  static_assert(V::kStep / kSide * kAcross == V::kConsumers && kSide == kStretch);

  // These place a consumer's terms among the step's queries, and have nothing to do with its keys.
  OPKILN_DEVICE static uint32_t top() { return warpgroup::consumer_index() / kAcross * kSide; }
  OPKILN_DEVICE static uint32_t left() { return warpgroup::consumer_index() % kAcross * kSide; }

  warpgroup::Operand<V::kPanel, V::kStep> score_grads_[2];
  warpgroup::Barrier<> stored_[2];
};

}  // namespace opkiln::attention::warpgroups
