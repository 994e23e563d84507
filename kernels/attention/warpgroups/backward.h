// The backward passes on warpgroups. They are those of backward/two_passes.h and backward/fused.h.
#pragma once

#include "kernels/attention/warpgroups/exchange.h"
#include "kernels/attention/warpgroups/producer.h"

namespace opkiln::attention::warpgroups {

template <typename V>
struct QueryGrads {
  using T = typename V::T;

  Feed<V> feed;

  OPKILN_DEVICE void run(const Arguments& arguments) {
    const Attention& job = arguments.job;
    run_block(arguments, feed, [&](Consumer<V>& consumer) {
      consumer.for_each_task([&](const Task& task, uint32_t steps) {
        const Place& place = task.place;
        const QuerySoftmaxes<V> softmaxes(job, Place(place));
        Sums<V> grad = {};
        if (steps > 0) add_steps(consumer, Scores<V>(job, place), softmaxes, grad, steps);
        store_sums<V>(query_rows<V>(job, job.query_grad, place), place, grad, job.scale);
      });
    });
  }

  OPKILN_DEVICE static void add_steps(Consumer<V>& consumer, const Scores<V>& scores,
                                      const QuerySoftmaxes<V>& softmaxes, Sums<V>& query_grad,
                                      uint32_t steps) {
    const auto& panel = consumer.panels.await();
    const auto query = panel[0].along(consumer.top()), output_grad = panel[1].along(consumer.top());
#pragma unroll 1
    for (uint32_t i = 0; i < steps; ++i) {
      const auto& key = consumer.firsts.await();
      const Step step = consumer.step();
      Block<V> weights, grads;
      const auto pairs = scores.load_pairs_during(
          step, [&] { start_gemm<T, V::kDepth>(weights, query, key.along()); });
      start_gemm<T, V::kDepth>(grads, output_grad, consumer.seconds.await().along());
      finish_gemms_but<0>(weights, grads);
      consumer.seconds.release();
      differentiate(weights, grads, scores, step, pairs, consumer.note().key_bias.values,
                    softmaxes.has_huge_peak, [&](Element i) { return softmaxes.rows[i]; });
      const auto score_grads = rounded<V>(grads);
      start_adding<T, V::kTiles>(query_grad, score_grads, key.down());
      finish_gemms_but<0>(query_grad);
      consumer.firsts.release();
    }
    consumer.panels.release();
  }
};

// With V::kIsFused, it also adds to the queries' gradient.
template <typename V>
struct KeyGrads {
  using T = typename V::T;
  using Panel = Vector<typename Feed<V>::Panel, 2>;

  Feed<V> feed;
  Optional<V::kIsFused, Exchange<V>> exchange;

  struct Grads {
    Sums<V> key = {}, value = {};
    OfRows<V> bias;
  };

  OPKILN_DEVICE void run(const Arguments& arguments) {
    const Attention& job = arguments.job;
    if constexpr (V::kIsFused) exchange.init();
    run_block(arguments, feed, [&](Consumer<V>& consumer) {
      uint32_t done = 0;
      consumer.for_each_task([&](const Task& task, uint32_t steps) {
        const Place& place = task.place;
        Grads grads;
#pragma unroll 1
        for (uint32_t member = 0; member < job.group; ++member) {
          grads.bias = {};
          if (steps > 0) add_head(job, later_head(place, member), consumer, grads, steps, done);
          if (V::kIsGeneral) store_bias_grad<V>(job, later_head(place, member), grads.bias);
        }
        if (steps > 0) consumer.panels.release();
        store_key_grads<V>(job, Place(place), grads.key, grads.value);
      });
    });
  }

  OPKILN_DEVICE void add_head(const Attention& job, const Place& place, Consumer<V>& consumer,
                              Grads& sums, uint32_t steps, uint32_t& done) {
    const Scores<V> scores(job, place);
    const QuerySums<V> query_sums(job, place);
    const Panel& panel = consumer.panels.await();
    const auto key = panel[0].along(consumer.top()), value = panel[1].along(consumer.top());
#pragma unroll 1
    for (uint32_t i = 0; i < steps; ++i, ++done) {
      const auto& query = consumer.firsts.await();
      const Step step = consumer.step();
      const StagedSoftmax<V>& softmax = consumer.note().softmax;
      const auto softmax_of = softmax.columns_from(0);
      Block<V> weights, grads;
      const auto pairs = scores.load_pairs_during(
          step, [&] { start_gemm<T, V::kDepth>(weights, key, query.along()); });
      const auto& output_grad = consumer.seconds.await();
      start_gemm<T, V::kDepth>(grads, value, output_grad.along());
      if constexpr (V::kIsPlain) {
        const bool has_huge_peak = softmax.has_huge_peak();
        finish_gemms_but<1>(weights);
        weigh_again(weights, scores, step, has_huge_peak, softmax_of);
        finish_gemms_but<0>(grads);
        update(grads,
               [&](Element i, float grad) { return (grad - softmax_of(i).delta) * weights[i]; });
      } else {
        finish_gemms_but<0>(weights, grads);
        differentiate(weights, grads, scores, step, pairs, nullptr, false, softmax_of);
        for_each<1, V::kTiles>([&](Element i) { sums.bias[i] += grads[i]; });
      }

      const auto rounded_weights = rounded<V>(weights), score_grads = rounded<V>(grads);
      if constexpr (V::kIsFused) exchange.store(done, score_grads);
      start_adding<T, V::kTiles>(sums.value, rounded_weights, output_grad.down());
      QueryTerms terms;
      if constexpr (V::kIsFused) exchange.start_terms(terms, done, panel[0]);
      start_adding<T, V::kTiles>(sums.key, score_grads, query.down());
      if constexpr (V::kIsFused) {
        // The atomics hold up the warp for long, so they go while the keys' GEMM runs.
        finish_gemms_but<1>(sums.value, terms);
        consumer.seconds.release();
        exchange.add_terms(terms, query_sums, step.left, scores.band.columns);
        finish_gemms_but<0>(sums.key);
      } else {
        finish_gemms_but<0>(sums.value, sums.key);
        consumer.seconds.release();
      }
      consumer.firsts.release();
    }
  }
};

}  // namespace opkiln::attention::warpgroups
