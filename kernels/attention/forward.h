// The forward pass, with an online softmax. A block takes a panel of queries.
#pragma once

#include "kernels/attention/online_softmax.h"
#include "kernels/attention/streams.h"
#include "kernels/attention/walk.h"

namespace opkiln::attention {

OPKILN_DEVICE float log_sum_exp(float peak, float total) {
  return (peak + quick_log2(total)) / kLog2E;
}
OPKILN_DEVICE float normalizer_of(float total) { return total == 0.0f ? 0.0f : 1.0f / total; }

OPKILN_DEVICE void store_statistics(float* to, uint32_t stride, float peak, float normalizer) {
  store(to, peak);
  store(to + stride, normalizer);
}

template <typename V>
OPKILN_DEVICE void store_results(const Attention& job, const Place& place,
                                 const OnlineSoftmax<V>& softmax, float factor) {
  const auto output = query_rows<V>(job, job.output, place);
  for_each_row<V>(top_of<V>(place), [&](Element i, uint32_t y) {
    const Place own = place_of_row<V>(job, place, y);
    const uint32_t query = query_of<V>(job, y);
    float peak = softmax.peaks[i], total = tile::reduce_row(softmax.totals[i], Sum{}), fade = 1.0f;
    if (job.sinks.address && place.is_sequence && (!V::kIsCached || place.part == 0)) {
      const float sink = number_of(job.sinks, own), was = peak;
      peak = max(peak, sink);
      fade = quick_exp2(was - peak);
      total = fma(total, fade, quick_exp2(sink - peak));
    }

    const bool leads_row = tile::lane_in_row() == 0;
    const float normalizer = normalizer_of(total);
    const bool is_split = V::kIsCached && job.splits.count > 1;
    if (job.statistics && leads_row && !is_split &&
        query < (job.query_offsets ? place.queries.count : job.padded_queries)) {
      store_statistics(own.peaks(job) + query, job.padded_queries, peak, normalizer);
    }
    if (y >= output.count) return;
    const uint64_t row = own.head_index(job) * job.queries + place.queries.first + query;
    if (is_split) {
      const uint64_t at = row * job.splits.count + place.part;
      store_row<V>(job.splits.outputs + at * output.size, output.size, 0, softmax.output, i, fade);
      if (leads_row) store(job.splits.statistics + 2 * at, Vector<float, 2>{peak, total});
      return;
    }
    store_row<V>(output.nearest(y, 0), output.size, 0, softmax.output, i,
                 fade * normalizer * factor);
    if (job.lse && leads_row) store(job.lse + row, log_sum_exp(peak, total));
  });
}

template <typename V>
struct Forward {
  using Stream = KeyStream<V, true>;
  Stages<typename Stream::Stage> stages;
  Optional<(V::kInShared > 0), StagedPanel<V>> queries;
  Parked<Place> parked;

  OPKILN_DEVICE void run(const Attention& job) {
    const Place place = find_place<V>(job);
    if (!has_rows<V>(job, place)) return;
    parked.park(place);
    const auto query = hold<V>(queries, query_rows<V>(job, job.query, place), place);
    const Scores<V> scores(job, place);
    OnlineSoftmax<V> softmax(scores.scale());

    walk(job, place, scores, stages, Stream(job, place),
         [&](const auto& stage, Step step, uint32_t first) {
           Block<V> weights = {};
           const auto multiply = [&] { add_dots<V>(weights = {}, query, stage.key, first); };
           bool is_weighed = false;
           if (softmax.can_guess() && scores.has_all(step)) {
             multiply();
             is_weighed = softmax.guess(weights);
           }
           if (!is_weighed) {
             const auto pairs = scores.load_pairs_during(step, multiply);
             scores.finish(weights, step, pairs, stage.bias.values + first, [](auto...) {});
             softmax.weigh(weights);
           }
           // Dropout's scale can wait for the output.
           if (scores.has_dropout()) scores.draw_dropout(step).apply(weights, 1.0f);
           add_weighted<V>(softmax.output, weights, stage.value, first, 0);
         });
    store_results(reread(job), parked.get(), softmax, scores.dropout_scale());
  }
};

}  // namespace opkiln::attention
