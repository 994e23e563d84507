// The squares of the scores, of which a block takes one to sum a pair bias's gradient there.
#pragma once

#include "kernels/attention/band.h"
#include "kernels/attention/products.h"

namespace opkiln::attention {

struct SquarePlace {
  Place place;  // It has the first head and sequence. Its `part` is the matrix to write.
  uint32_t left;
};

template <typename V>
OPKILN_DEVICE SquarePlace find_square(const Attention& job, uint32_t index) {
  const PairSums& to = job.pair_sums;
  Place place = whole(job);
  const uint32_t left = split_off(index, ceil_div(job.keys, V::kStep)) * V::kStep;
  place.panel = split_off(index, ceil_div(job.queries, V::kPanel));
  place.part = index;
  place.head = split_off(index, to.heads);
  place.sequence = split_off(index, to.sequences);
  place.batch = split_off(index, job.batches);
  place.sequence += index;  // It is the chunk, if the sequences are summed.
  return {place, left};
}

template <typename V>
OPKILN_DEVICE bool is_in_band(const Attention& job, const Place& place, uint32_t left) {
  const uint32_t top = place.panel * V::kPanel;
  return band_of<V>(job, place).with_any(top, top + V::kPanel - 1, V::kStep).has(left);
}

// The heads that a block sums over, and the sequences, which are `chunks` apart.
OPKILN_DEVICE uint32_t count_heads(const Attention& job) {
  return job.pair_sums.heads == 1 ? job.heads : 1;
}
OPKILN_DEVICE uint32_t count_sequences(const Attention& job, const Place& place) {
  const PairSums& to = job.pair_sums;
  return to.sequences == 1 ? uniform(ceil_div(job.sequences - place.sequence, to.chunks)) : 1;
}

template <typename V, uint32_t kSlabs>
OPKILN_DEVICE void store_square(const Attention& job, const Place& place, uint32_t left,
                                const Vector<Block<V>, kSlabs>& sums) {
  float* const first = job.pair_sums.address + uint64_t{place.part} * job.queries * job.keys;
  const Matrix<float> grad = {first, job.keys, job.queries, job.keys};
  for_each<V::kStrips, kSlabs * V::kTiles>([&](Element i) {
    const uint32_t y = top_of<V>(place) + i.m * tile::kSize + tile::row(i.r);
    const uint32_t x = left + i.n * tile::kSize + tile::column(i.c);
    const Vector<float, 1> sum = {sums[i.n / V::kTiles][i.m][i.n % V::kTiles][i.r][i.c]};
    if (grad.has(y, x)) store(grad.at(y, x), sum);
  });
}

}  // namespace opkiln::attention
