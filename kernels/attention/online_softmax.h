// A softmax that takes its scores a few columns at a time, and the output that it weighs.
#pragma once

#include "kernels/attention/scores.h"

namespace opkiln::attention {

// A row's weights are exp2(score - peak). Moving the peak means rescaling the output, so it stays
// until a score passes it by this much. Weights of up to 256 lose nothing in either dtype.
constexpr float kHeadroom = 8.0f, kLargestWeight = 256.0f;

// The general passes hand it scores. The plain ones hand it dot products and a positive scale,
// which saves a multiply.
template <typename V>
class OnlineSoftmax {
 public:
  Sums<V> output = {};
  OfRows<V> peaks, totals = {};  // Each lane sums its own columns.

  // The peak starts finite, so that a masked score gets the weight 0. From -inf, it would get NaN.
  OPKILN_DEVICE explicit OnlineSoftmax(float scale) : scale_(scale) {
    for_each_row<V>(0, [&](Element i, uint32_t) { peaks[i] = -kLargest; });
  }

  // Turns scores into weights. One vote shows that no peak must move, so most steps need no
  // shuffle.
  OPKILN_DEVICE void weigh(Block<V>& scores) {
    weigh(scores, [&](const OfRows<V>& fades) { tile::scale_rows(output, fades); });
  }

  // The same, but if a peak moves, it leaves the output to `fade(factors)`.
  template <typename Fade>
  OPKILN_DEVICE void weigh(Block<V>& scores, Fade fade) {
    OfRows<V> largest;
    for_each<V::kStrips, V::kTiles>(
        [&](Element i) { largest[i] = i.n + i.c == 0 ? scores[i] : max(largest[i], scores[i]); });
    bool is_too_low = false;
    for_each_row<V>(0, [&](Element i, uint32_t) {
      if (V::kIsPlain) largest[i] *= scale_;
      is_too_low |= largest[i] - peaks[i] > kHeadroom;
    });
    OfRows<V> factors = for_all_rows(scale_);
    if (vendor::ballot(is_too_low) || (V::kIsPlain && has_huge_peak_)) {
      fade(move_peaks(largest));
      if (V::kIsPlain) scale_huge_rows(scores, factors);
    }
    add_to_totals(exponentiate(scores, factors));
  }

  OPKILN_DEVICE bool can_guess() const { return V::kGuesses && !has_huge_peak_; }

  // Guesses that no peak must move, and looks for no maximum. If the sums of the weights leave any
  // doubt, it returns false, and the scores are lost. Otherwise it has done just what weigh()
  // would.
  OPKILN_DEVICE bool guess(Block<V>& scores) {
    const OfRows<V> sums = exponentiate(scores, for_all_rows(scale_));
    bool is_doubtful = false;
    for_each_row<V>(0, [&](Element i, uint32_t) { is_doubtful |= sums[i] > kLargestWeight - 1; });
    if (vendor::ballot(is_doubtful)) return false;
    add_to_totals(sums);
    return true;
  }

 private:
  OPKILN_DEVICE static OfRows<V> for_all_rows(float value) {
    OfRows<V> values;
    for_each_row<V>(0, [&](Element i, uint32_t) { values[i] = value; });
    return values;
  }

  // Returns the sums of the lane's new weights.
  OPKILN_DEVICE OfRows<V> exponentiate(Block<V>& scores, const OfRows<V>& factors) const {
    OfRows<V> sums;
    for_each<V::kStrips, V::kTiles>([&](Element i) {
      float& score = scores[i];
      score = quick_exp2(V::kIsPlain ? fma(score, factors[i], -peaks[i]) : score - peaks[i]);
      sums[i] = i.n + i.c == 0 ? score : sums[i] + score;
    });
    return sums;
  }

  OPKILN_DEVICE void add_to_totals(const OfRows<V>& sums) {
    for_each_row<V>(0, [&](Element i, uint32_t) { totals[i] += sums[i]; });
    // Summed after dropout's branch, the weights would be kept twice.
    if (V::kIsGeneral) {
      for_each_row<V>(0, [&](Element i, uint32_t) { vendor::compute_now(totals[i]); });
    }
  }

  // Each row decides for itself, so that its bits do not depend on its neighbours.
  OPKILN_DEVICE OfRows<V> move_peaks(const OfRows<V>& largest) {
    OfRows<V> fades;
    for_each_row<V>(0, [&](Element i, uint32_t) {
      const float was = peaks[i], top = tile::reduce_row(largest[i], Max{});
      peaks[i] = top - was > kHeadroom ? top : was;
      totals[i] *= fades[i] = quick_exp2(was - peaks[i]);
    });
    return fades;
  }

  // Scales the rows that have a huge peak now, and leaves `factors` of 1 for them.
  OPKILN_DEVICE void scale_huge_rows(Block<V>& scores, OfRows<V>& factors) {
    OfRows<V> now = for_all_rows(1.0f);
    bool is_any_huge = false;
    for_each_row<V>(0, [&](Element i, uint32_t) {
      if (!is_huge(peaks[i])) return;
      now[i] = scale_;
      factors[i] = 1.0f;
      is_any_huge = true;
    });
    has_huge_peak_ = vendor::ballot(is_any_huge);
    if (has_huge_peak_) tile::scale_rows(scores, now);
  }

  const float scale_;
  bool has_huge_peak_ = true;  // In any of the warp's rows.
};

}  // namespace opkiln::attention
