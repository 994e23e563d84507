// FlashAttention's main loop: a block walks along its panel of the scores, over only those columns
// that the band and the layout leave, while the pipeline streams in their operands.
#pragma once

#include "kernels/attention/scores.h"
#include "kernels/portable/pipeline.h"

namespace opkiln::attention {

// A panel's list of a layout has its length, and then two words for each stretch that the panel
// attends to: the stretch's index, and the bits of its tiles.
OPKILN_DEVICE uint32_t list_words(uint32_t columns) { return 1 + 2 * ceil_div(columns, kStretch); }

// Hands out the steps of a block.
template <typename V>
class Steps {
 public:
  OPKILN_DEVICE Steps(const Attention& job, const Place& place, const Band& band) {
    const uint32_t top = place.panel * V::kPanel;
    const int32_t last = smaller<int32_t>(query_of<V>(job, top + V::kPanel - 1), band.rows - 1);
    const int32_t first = band.first(query_of<V>(job, top)), end = band.end(last);
    index_ = first / V::kStep;
    count = end > first ? ceil_div(end, V::kStep) - index_ : 0;
    if constexpr (V::kIsCached) {
      const uint32_t share = divide(count + job.splits.count - 1, job.grid.parts);
      const uint32_t skipped = smaller(share * place.part, count);
      index_ += skipped;
      count = smaller(share, count - skipped);
    }
    if (V::kHasLayouts && (!V::kIsGeneral || job.visits.address)) {
      list_ = job.visits.address + place.head * job.visits.head_stride +
              uint64_t{place.panel} * list_words(band.columns);
      index_ = 0;
      count = load_uniform(list_) * kInStretch;
    }
  }

  uint32_t count;

  OPKILN_DEVICE Step next() {
    const uint32_t index = index_++;
    if (!V::kHasLayouts || (V::kIsGeneral && !list_)) return {index * V::kStep, ~0u};
    const uint32_t* visit = list_ + 1 + 2 * (smaller(index, count - 1) / kInStretch);
    const uint32_t tiles =
        load_uniform(visit + 1) >> top_in_panel<V>() / tile::kSize * kStretchTiles;
    return Step{load_uniform(visit) * kStretch, tiles}.from(index % kInStretch * V::kStep);
  }

 private:
  static constexpr uint32_t kInStretch = V::kHasLayouts ? kStretch / V::kStep : 1;
  static_assert(!V::kHasLayouts ||
                (kInStretch > 0 && V::kPanel / tile::kSize * kStretchTiles <= 32));

  uint32_t index_;
  const uint32_t* list_ = nullptr;
};

// Calls `work(stage, step, first)` for each V::kTiles tiles of columns in which this warp attends
// to something. They are the stage's from `first` on.
template <typename V, typename Stream, typename Work>
OPKILN_DEVICE void walk(const Attention& job, const Place& place, const Scores<V>& scores,
                        Stages<typename Stream::Stage>& stages, const Stream& stream, Work work) {
  using Stage = typename Stream::Stage;
  Steps<V> steps(job, place, scores.band);
  pipeline(
      stages, steps.count, stream, [&] { return steps.next(); },
      [&](const Stage& stage, Step step) {
#pragma unroll 1
        for (uint32_t first = 0; first < V::kStep; first += V::kTiles * tile::kSize) {
          if (scores.has_any(step.from(first))) work(stage, step.from(first), first);
        }
      });
}

}  // namespace opkiln::attention
