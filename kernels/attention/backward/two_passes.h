// The backward pass in two kernels, which is deterministic. The queries' gradient sums over the
// keys, and those of the keys and values over the queries, so each has a pass in which one warp
// owns each sum. The price is that both compute the scores: seven GEMMs, where fused.h has five.
#pragma once

#include "kernels/attention/streams.h"
#include "kernels/attention/walk.h"

namespace opkiln::attention {

// Returns output . output_grad for the lane's rows, which is each query's average of its weights'
// gradients, and stores it for later kernels.
template <typename V>
OPKILN_DEVICE OfRows<V> store_deltas(const Attention& job, const Place& place) {
  constexpr uint32_t kAtOnce = tile::kLanesPerRow * tile::kChunk;
  const auto output = query_rows<V>(job, job.output, place),
             grad = query_rows<V>(job, job.output_grad, place);
  OfRows<V> deltas;
  for_each_row<V>(top_of<V>(place), [&](Element i, uint32_t y) {
    float sum = 0.0f;
#pragma unroll 4
    for (uint32_t left = 0; left < V::kDepth * tile::kSize; left += kAtOnce) {
      const uint32_t x = left + tile::lane_in_row() * tile::kChunk;
      const auto a = widen(load<tile::kChunk>(output.nearest(y, x))),
                 b = widen(load<tile::kChunk>(grad.nearest(y, x)));
      float more = sum;
#pragma unroll
      for (uint32_t i = 0; i < tile::kChunk; ++i) more = fma(a[i], b[i], more);
      sum = output.has_column(x) ? more : sum;
    }
    deltas[i] = tile::reduce_row(sum, Sum{});
  });
  for_each_row<V>(top_of<V>(place), [&](Element i, uint32_t y) {
    if (y < output.count && tile::lane_in_row() == 0 && place.part == 0) {
      store(place.rows_of(job.deltas, job) + y, deltas[i]);
    }
  });
  return deltas;
}

// Returns the factor that the dot products still lack.
template <typename V, typename SoftmaxOf>
OPKILN_DEVICE float subtract_huge_peaks(Block<V>& dots, const Scores<V>& scores, bool has_huge_peak,
                                        SoftmaxOf softmax_of) {
  if (has_huge_peak) {
    update(dots,
           [&](Element i, float dot) { return dot * scores.scale() - softmax_of(i).huge_peak; });
  }
  return has_huge_peak ? 1.0f : scores.scale();
}

// Turns a plain pass's dot products into the normalized weights, times 2^kLift. The rows are keys.
template <uint32_t kLift = 0, typename V, typename SoftmaxOf>
OPKILN_DEVICE void weigh_again(Block<V>& dots, const Scores<V>& scores, Step step,
                               bool has_huge_peak, SoftmaxOf softmax_of) {
  scores.finish(dots, step, {}, nullptr, [](auto...) {});
  const float factor = subtract_huge_peaks<V>(dots, scores, has_huge_peak, softmax_of);
  update(dots, [&](Element i, float dot) {
    const float peak = softmax_of(i).peak;
    return quick_exp2(fma(dot, factor, kLift ? -(peak - kLift) : -peak));
  });
}

// Takes query . key in `weights`, and output_grad . value in `grads`. It leaves the scores'
// gradient in `grads` and, if the rows are keys, the normalized weights, less the dropped ones, in
// `weights`. For a pair bias, it leaves the last multiply, of `grads` by `weights`, to the sum's
// FMA. `softmax_of(element)` returns an element's Softmax. Only a plain pass ever sets
// `has_huge_peak`.
template <typename V, typename SoftmaxOf>
OPKILN_DEVICE void differentiate(Block<V>& weights, Block<V>& grads, const Scores<V>& scores,
                                 Step step, const typename Scores<V>::Pairs& pairs,
                                 const float* key_bias, bool has_huge_peak, SoftmaxOf softmax_of) {
  Dropped<V> dropped;
  if (scores.has_dropout()) {
    dropped = scores.draw_dropout(step);
    dropped.apply(grads, scores.dropout_scale());
  }
  update(grads, [&](Element i, float grad) {
    if (V::kStartsFromDelta) return grad;
    const Softmax row = softmax_of(i);
    return V::kIsByKey ? grad - row.delta
                       : fma(grad, row.normalizer, -(row.delta * row.normalizer));
  });
  scores.finish(weights, step, pairs, key_bias, [&](Element i, float slope) { grads[i] *= slope; });
  const float factor = subtract_huge_peaks<V>(weights, scores, has_huge_peak, softmax_of);
  for_each<V::kStrips, V::kTiles>([&](Element i) {
    const Softmax row = softmax_of(i);
    float& weight = weights[i];
    weight = quick_exp2(V::kIsPlain ? fma(weight, factor, -row.peak) : weight - row.peak);
    if (V::kIsByKey && !V::kIsPlain) weight *= row.normalizer;
    if (!V::kIsByPair) grads[i] *= weight;
  });
  // Multiplied after dropout's branch, the weights would be kept twice.
  if (V::kIsByKey && V::kIsGeneral) {
    for_each<V::kStrips, V::kTiles>([&](Element i) { vendor::compute_now(grads[i]); });
  }
  if (V::kIsByKey && scores.has_dropout()) dropped.apply(weights, 1.0f);
}

// The softmax of each of a lane's queries. Making it stores their deltas.
template <typename V>
struct QuerySoftmaxes {
  tile::RowValues<Softmax, V::kStrips> rows;
  bool has_huge_peak;

  OPKILN_DEVICE QuerySoftmaxes(const Attention& job, const Place& place) {
    for_each_row<V>(top_of<V>(place), [&](Element i, uint32_t y) {
      const float* peak = place.peaks(job) + smaller(y, place.queries.count - 1);
      rows[i] = {load(peak), load(peak + job.padded_queries), 0.0f};
    });
    const OfRows<V> deltas = store_deltas<V>(reread(job), place);
    bool is_any_huge = false;
    for_each_row<V>(0, [&](Element i, uint32_t) {
      rows[i].delta = deltas[i];
      is_any_huge |= is_huge(rows[i].peak);
    });
    has_huge_peak = V::kIsPlain && vendor::ballot(is_any_huge);
  }
};

// Computes the queries' gradient, and the deltas that the later passes read.
template <typename V>
struct QueryGrads {
  using Stream = KeyStream<V, false>;
  Stages<typename Stream::Stage> stages;
  Optional<(V::kInShared > 0), StagedPanel<V>> queries;
  Optional<(V::kInShared > 1), StagedPanel<V>> output_grads;
  Parked<Place> parked;

  OPKILN_DEVICE void run(const Attention& job) {
    Place place = find_place<V>(job);
    if (!has_rows<V>(job, place)) return;
    parked.park(place);
    const auto query = hold<V>(queries, query_rows<V>(job, job.query, place), place);
    const auto output_grad =
        hold<V>(output_grads, query_rows<V>(job, reread(job).output_grad, place), place);
    const QuerySoftmaxes<V> softmaxes(job, place);
    const Scores<V> scores(reread(job), place);

    Sums<V> query_grad = {};
    walk(job, place, scores, stages, Stream(reread(job), place),
         [&](const auto& stage, Step step, uint32_t first) {
           Block<V> weights = {}, grads = {};
           const auto pairs = scores.load_pairs_during(
               step, [&] { add_dots<V>(weights, query, stage.key, first); });
           add_dots<V>(grads, output_grad, stage.value, first);
           differentiate(weights, grads, scores, step, pairs, stage.bias.values + first,
                         softmaxes.has_huge_peak, [&](Element i) { return softmaxes.rows[i]; });
           add_weighted<V>(query_grad, grads, stage.key, first, first_sum<V>(place));
         });
    const Attention& same = reread(job);
    place = parked.get();
    store_sums<V>(query_rows<V>(same, same.query_grad, place), place, query_grad, same.scale);
  }
};

template <typename V>
OPKILN_DEVICE void store_key_grads(const Attention& job, const Place& place,
                                   const Sums<V>& key_grad, const Sums<V>& value_grad) {
  store_sums<V>(key_rows<V>(job.key_grad, place), place, key_grad, job.scale);
  store_sums<V>(key_rows<V>(job.value_grad, place), place, value_grad,
                job.dropout.threshold ? job.dropout.scale : 1.0f);
}

template <typename V>
OPKILN_DEVICE void store_bias_grad(const Attention& job, const Place& place,
                                   const OfRows<V>& grads) {
  if (!job.key_bias_grad || place.part != 0) return;
  const uint64_t row =
      (uint64_t{place.head} * job.batches + place.batch) * job.sequences + place.sequence;
  for_each_row<V>(top_of<V>(place), [&](Element i, uint32_t y) {
    const float total = tile::reduce_row(grads[i], Sum{});
    if (y < job.keys && tile::lane_in_row() == 0) {
      store(job.key_bias_grad + row * job.keys + y, total);
    }
  });
}

// A warp's keys and values, and the sums of their gradients. The scores are transposed here, with a
// row for each key.
template <typename V, typename Key, typename Value>
struct KeyRows {
  Key key;
  Value value;
  Sums<V> key_grad = {}, value_grad = {};

  // Adds the stage's queries from `first` on, and returns the gradient of their scores.
  OPKILN_DEVICE Block<V> add(const Scores<V>& scores, const typename QueryStream<V>::Stage& stage,
                             Step step, uint32_t first, uint32_t first_sum) {
    const auto softmax_of = stage.softmax.columns_from(first);
    Block<V> weights = {}, grads = {};
    const auto pairs =
        scores.load_pairs_during(step, [&] { add_dots<V>(weights, key, stage.query, first); });
    if (V::kStartsFromDelta) update(grads, [&](Element i, float) { return -softmax_of(i).delta; });
    add_dots<V>(grads, value, stage.output_grad, first);
    differentiate(weights, grads, scores, step, pairs, nullptr, stage.softmax.has_huge_peak(),
                  softmax_of);
    add_weighted<V>(value_grad, weights, stage.output_grad, first, first_sum);
    add_weighted<V>(key_grad, grads, stage.query, first, first_sum);
    return grads;
  }

  OPKILN_DEVICE void store(const Attention& job, const Place& place) const {
    store_key_grads<V>(job, place, key_grad, value_grad);
  }
};

template <typename V, typename Key, typename Value>
OPKILN_DEVICE KeyRows<V, Key, Value> key_rows_of(const Key& key, const Value& value) {
  return {key, value};
}

// Computes the gradients of the keys, the values and the keys' bias. A block takes a panel of keys
// past each of the query heads that share them.
template <typename V>
struct KeyGrads {
  Stages<typename QueryStream<V>::Stage> stages;
  Optional<(V::kInShared > 0), StagedPanel<V>> keys;
  Optional<(V::kInShared > 1), StagedPanel<V>> values;
  Parked<Place> parked;

  OPKILN_DEVICE void run(const Attention& job) {
    Place place = find_place<V>(job);
    if (!has_rows<V>(job, place)) return;
    parked.park(place);
    auto rows = key_rows_of<V>(hold<V>(keys, key_rows<V>(job.key, place), place),
                               hold<V>(values, key_rows<V>(job.value, place), place));
#pragma unroll 1
    for (uint32_t member = 0;;) {
      const Attention& same = reread(job);
      const Scores<V> scores(same, place);
      OfRows<V> bias_grad = {};
      walk(same, place, scores, stages, QueryStream<V>(same, place),
           [&](const auto& stage, Step step, uint32_t first) {
             const Block<V> grads = rows.add(scores, stage, step, first, first_sum<V>(place));
             if (V::kIsGeneral) {
               for_each<V::kStrips, V::kTiles>([&](Element i) { bias_grad[i] += grads[i]; });
             }
           });
      place = parked.get();
      place.head += member;
      if (V::kIsGeneral) store_bias_grad<V>(reread(job), place, bias_grad);
      if (++member == reread(job).group) break;
      ++place.head;
    }
    rows.store(reread(job), place);
  }
};

}  // namespace opkiln::attention
