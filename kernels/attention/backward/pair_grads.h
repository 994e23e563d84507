// The gradient of a pair bias, which sums over the sequences and heads that share the bias.
//
// A block stays at one square of the scores, and streams all four operands past it. The kernel
// for heads of 64 also serves all larger ones, whose columns it takes 64 at a time.
#pragma once

#include "kernels/attention/arrange.h"
#include "kernels/attention/backward/square_stream.h"
#include "kernels/attention/backward/squares.h"
#include "kernels/attention/backward/two_passes.h"

namespace opkiln::attention {

template <typename V>
struct PairGrads {
  // The square is cut into slabs whose scores fit in registers. If there is only one, they can wait
  // there for more of the head's columns.
  static constexpr uint32_t kSlabWidth = V::kTiles * tile::kSize, kSlabs = V::kStep / kSlabWidth;
  static constexpr bool kTakesPieces = V::kDepth == 4;
  static_assert(V::kPanel == kStretch && (!kTakesPieces || kSlabs == 1));

  using Square = Vector<Block<V>, kSlabs>;
  using Stream = SquareStream<V>;
  using Stage = typename Stream::Stage;
  using Item = typename Stream::Item;

  Stages<Stage> stages;
  Parked<Place> parked;

  OPKILN_DEVICE void run(const Attention& job) {
    const auto [place, left] = find_square<V>(job, block_index());
    parked.park(place);
    block_barrier();

    const uint32_t tiles = tiles_seen(job, place, left);
    const Step square = {left, tiles >> top_in_panel<V>() / tile::kSize * kStretchTiles};
    Square sums = {};
#pragma unroll 1
    for (uint32_t head = 0; tiles != 0 && head < count_heads(reread(job)); ++head) {
      add_head(sums, reread(job), head, square);
    }
    store_square<V>(reread(job), parked.get(), left, sums);
  }

  OPKILN_DEVICE static uint32_t tiles_seen(const Attention& job, const Place& place,
                                           uint32_t left) {
    if (!is_in_band<V>(job, place, left)) return 0;
    const uint32_t top = place.panel * V::kPanel;
    const Layout& layout = job.pair_sums.layout;
    if (!layout.address) return ~0u;
    return uniform(
        tiles_in(layout, place.head, {top, job.queries}, {left, job.keys}, kStretchTiles));
  }

  OPKILN_DEVICE Place place_of(uint32_t head, uint32_t sequence) const {
    Place place = parked.get();
    place.head += head;
    place.sequence += sequence;
    return place;
  }

  OPKILN_DEVICE void add_head(Square& sums, const Attention& job, uint32_t head, Step square) {
    Place place = place_of(head, 0);
    place.key_head = uniform(place.head / job.group);
    const uint32_t size = kTakesPieces ? larger(job.query.size, job.value.size) : Stream::kWidth;
    const uint32_t chunks = job.pair_sums.chunks;
    const uint32_t count = ceil_div(size, Stream::kWidth) * count_sequences(job, place);

    const Stream stream(job, place, square.left);
    Scores<V> scores(job, place);
    Block<V> weights = {}, grads = {};
    Item upcoming = {};
    const auto plan = [&] {
      const Item item = upcoming;
      if ((upcoming.column += Stream::kWidth) >= size) upcoming = {item.sequence + chunks, 0};
      return item;
    };
    const auto work = [&](const Stage& stage, Item item) {
      if (scores.differs_by_sequence()) scores.move_to(reread(job), place_of(head, item.sequence));
#pragma unroll
      for (uint32_t slab = 0; slab < kSlabs; ++slab) {
        const uint32_t top = top_in_panel<V>(), first = slab * kSlabWidth;
        // The square never moves, but all that follows from it would not fit in registers.
        const Step step =
            Step{opaque_uniform(square.left), opaque_uniform(square.tiles)}.from(first);
        const HeldInShared<V> query = {stage.query, top}, output_grad = {stage.output_grad, top};
        const auto pairs =
            scores.load_pairs_during(step, [&] { add_dots<V>(weights, query, stage.key, first); });
        add_dots<V>(grads, output_grad, stage.value, first);
        if (kTakesPieces && item.column + Stream::kWidth < size) return;
        const auto softmax_of = [&](Element i) {
          const uint32_t y = top + i.m * tile::kSize + tile::row(i.r);
          return stage.softmax.get([&](const float* all) { return all[y]; });
        };
        differentiate(weights, grads, scores, step, pairs, stage.bias.values + first, false,
                      softmax_of);
        for_each<V::kStrips, V::kTiles>([&](Element i) {
          float& sum = sums[slab][i];
          vendor::compute_now(sum = fma(grads[i], weights[i], sum));
        });
        weights = grads = {};
      }
    };
    pipeline(stages, count, stream, plan, work);
  }
};

}  // namespace opkiln::attention
