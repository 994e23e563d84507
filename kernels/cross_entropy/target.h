// A row's target, as the share of the loss that each class has.
//
// Every form of cross-entropy is sum(share[c] * -log(softmax(x)[c])). A class index puts its share
// on one column, and label smoothing and probabilities spread theirs over all of them.
#pragma once

#include "kernels/cross_entropy/arguments.h"
#include "kernels/portable/math.h"
#include "kernels/rows/span.h"

namespace opkiln {

class Target {
 public:
  static constexpr uint32_t kNoColumn = 1u << 31;

  template <typename Row>
  OPKILN_DEVICE Target(const Row& row, const Objective& objective, uint64_t classes)
      : objective_(objective),
        probabilities_(row.in_any_dtype(objective.probabilities)),
        even_share_(objective.label_smoothing / static_cast<float>(classes)),
        is_ignored_(!row.exists()) {
    if (is_ignored_ || objective.targets == nullptr) return;
    const uint64_t target = load(objective.targets + row.index());
    is_ignored_ = target == objective.ignore_index;
    if (is_ignored_) return;
    // A kernel cannot raise, so a target that is out of range turns its row into NaN.
    weight_ = kNan;
    if (target >= classes) return;
    column_ = static_cast<uint32_t>(target);
    weight_ = objective.class_weights != nullptr ? load(objective.class_weights + target) : 1.0f;
  }

  OPKILN_DEVICE bool is_ignored() const { return is_ignored_; }

  // What the row adds to the divisor of the mean.
  OPKILN_DEVICE float count() const { return objective_.targets != nullptr ? weight_ : 1.0f; }

  // The column of a class index, and its share beyond what is spread.
  OPKILN_DEVICE uint32_t column() const { return column_; }
  OPKILN_DEVICE float own_share() const { return weight_ * (1.0f - objective_.label_smoothing); }

  // Applies `change` to the class index's element, if the packet at `column` has it.
  template <uint32_t kWidth, typename Change>
  OPKILN_DEVICE void at_own_column(uint32_t column, rows::Floats<kWidth>& values,
                                   Change change) const {
    const uint32_t own = column_ - column;
    if (own >= kWidth) return;
    // Given `i == own`, nvcc would index the values, and so move them out of their registers.
    const uint32_t mask = opaque(1u << own);
#pragma unroll
    for (uint32_t i = 0; i < kWidth; ++i) values[i] = mask >> i & 1 ? change(values[i]) : values[i];
  }

  OPKILN_DEVICE bool is_spread() const {
    return objective_.targets == nullptr || objective_.label_smoothing != 0.0f;
  }

  template <uint32_t kWidth>
  OPKILN_DEVICE rows::Floats<kWidth> spread_shares(uint32_t column) const {
    const rows::Packet<kWidth> at{column, kWidth, 0};
    auto shares = map([&](float) { return even_share_; }, rows::Floats<kWidth>{});
    if (objective_.targets == nullptr) {
      const float kept = 1.0f - objective_.label_smoothing;
      shares = map([&](float given) { return fma(kept, given, even_share_); }, probabilities_(at));
    }
    if (objective_.class_weights == nullptr) return shares;
    return map([](float share, float weight) { return share * weight; }, shares,
               rows::load_anywhere(objective_.class_weights, at));
  }

 private:
  const Objective& objective_;
  rows::AnySpan probabilities_;
  float even_share_;
  bool is_ignored_;
  uint32_t column_ = kNoColumn;
  float weight_ = 0.0f;
};

}  // namespace opkiln
