// Dropout of attention's weights, which comes after the softmax has summed them.
#pragma once

#include "kernels/attention/walk.h"
#include "kernels/dropout/mask.h"

namespace opkiln::attention {

// The kernels of smaller heads have no registers to spare for dropout, and leave it out.
constexpr uint32_t kSmallestHeadWithDropout = 64;

enum class Rows { kQueries, kKeys };  // What the rows of a pass's scores are.

// The mask of one head, as a warp whose rows start at `top` sees it.
template <uint32_t kDepth, Rows kRows = Rows::kQueries>
class Dropout {
 public:
  // opaque() moves the mask to vector registers, as gfx90a has no scalar ones left for it.
  template <typename T>
  OPKILN_DEVICE Dropout(const Head<T>& head, uint32_t top)
      : randomness_(head.job.dropout),
        mask_(randomness_, kIsCompiled ? opaque(static_cast<uint32_t>(head.index())) : 0),
        top_(top) {}

  OPKILN_DEVICE bool is_on() const { return kIsCompiled && randomness_.threshold != 0; }

  OPKILN_DEVICE float scale() const { return is_on() ? randomness_.scale : 1.0f; }

  // Whether element [t][r][c] is dropped, in a strip whose first column is `left`.
  OPKILN_DEVICE bool drops(uint32_t left, uint32_t t, uint32_t r, uint32_t c) const {
    const uint32_t y = top_ + tile::row(r), x = left + t * tile::kSize + tile::column(c);
    // Multiples of the golden ratio spread the queries evenly over the mask, so that no two of them
    // share a position at lengths of up to 2^15, and beyond that only distant ones do.
    return mask_.drops(kRows == Rows::kQueries ? y * kGolden + x : x * kGolden + y);
  }

  // Multiplies the elements that are kept by `factor`, and zeroes the others.
  template <uint32_t kTiles>
  OPKILN_DEVICE void apply(Strip<float, kTiles>& strip, uint32_t left, float factor) const {
    if (!is_on()) return;
    for_each<kTiles>([&](uint32_t t, uint32_t r, uint32_t c) {
      strip[t][r][c] = drops(left, t, r, c) ? 0.0f : strip[t][r][c] * factor;
    });
  }

 private:
  static constexpr bool kIsCompiled = kDepth * tile::kSize >= kSmallestHeadWithDropout;

  const Randomness& randomness_;
  const DropoutMask mask_;
  const uint32_t top_;
};

}  // namespace opkiln::attention
