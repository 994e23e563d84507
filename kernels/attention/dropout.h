// Dropout of the softmax's weights. The mask is a hash, which each pass computes anew.
#pragma once

#include "kernels/attention/products.h"
#include "kernels/dropout/mask.h"

namespace opkiln::attention {

// Which of the lane's elements of a Block are dropped, as a bit for each.
template <typename V>
class Dropped {
 public:
  Dropped() = default;

  // The block begins at row `top` and column `left` of the scores. Unrolled, the hashes of all its
  // tiles would be interleaved, and take registers from the calls that have no dropout.
  OPKILN_DEVICE Dropped(const DropoutMask& mask, uint32_t top, uint32_t left) {
    static_assert(!V::kIsGeneral || V::kStrips * V::kTiles * kInLane <= 32);
#pragma unroll 1
    for (uint32_t t = 0; t < V::kStrips * V::kTiles; ++t) {
      const uint32_t first_y = opaque(top + t / V::kTiles * tile::kSize + tile::row(0));
      const uint32_t first_x = opaque(left + t % V::kTiles * tile::kSize + tile::column(0));
      uint32_t in_tile = 0;
      for_each([&](uint32_t r, uint32_t c) {
        const uint32_t y = first_y + tile::row_offset(r), x = first_x + tile::column_offset(c);
        // Multiples of the golden ratio spread the queries evenly over the mask, so that no two of
        // them share a position at lengths of up to 2^15, and beyond that only distant ones do.
        const uint32_t position = V::kIsByKey ? x * kGolden + y : y * kGolden + x;
        if (mask.drops(position)) in_tile |= bit_of({0, 0, r, c});
      });
      bits_ |= in_tile << t * kInLane;
    }
  }

  // Zeroes the elements that are dropped, and multiplies the others by `factor`.
  OPKILN_DEVICE void apply(Block<V>& block, float factor) const {
    update(block, [&](Element i, float x) { return bits_ & bit_of(i) ? 0.0f : x * factor; });
  }

 private:
  OPKILN_DEVICE static uint32_t bit_of(Element i) {
    return 1u << (((i.m * V::kTiles + i.n) * tile::kRows + i.r) * tile::kColumns + i.c) % 32;
  }

  uint32_t bits_ = 0;
};

}  // namespace opkiln::attention
