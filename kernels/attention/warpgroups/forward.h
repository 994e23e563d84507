// The forward pass on warpgroups.
//
// The tensor cores are so fast that a softmax takes nearly as long as its two GEMMs, so it must run
// beside them. A consumer starts the next step's scores together with this step's output, and
// weighs the former while the latter runs. The other consumers' GEMMs fill what time that leaves.
// They fall out of step by themselves, and barriers that make them take turns gain nothing.
#pragma once

#include "kernels/attention/forward.h"
#include "kernels/attention/warpgroups/producer.h"

namespace opkiln::attention::warpgroups {

template <typename V>
struct Forward {
  using T = typename V::T;

  Feed<V> feed;

  OPKILN_DEVICE void run(const Arguments& arguments) {
    const Attention& job = arguments.job;
    run_block(arguments, feed, [&](Consumer<V>& consumer) {
      consumer.for_each_task([&](const Task& task, uint32_t steps) {
        const Place& place = task.place;
        const Scores<V> scores(job, place);
        OnlineSoftmax<V> softmax(scores.scale());
        if (steps > 0) attend(consumer, scores, softmax, steps);
        store_results(job, Place(place), softmax, scores.dropout_scale());
      });
    });
  }

  OPKILN_DEVICE static void attend(Consumer<V>& consumer, const Scores<V>& scores,
                                   OnlineSoftmax<V>& softmax, uint32_t steps) {
    const auto query = consumer.panels.await()[0].along(consumer.top());
    Block<V> block;
    decltype(rounded<V>(block)) weights;
    const auto start_output = [&] {
      start_adding<T, V::kTiles>(softmax.output, weights, consumer.seconds.await().down());
    };
    const auto finish_output = [&] {
      finish_gemms_but<0>(softmax.output);
      consumer.seconds.release();
    };

    // Leaves a step's weights in `block`. Unless it is the first, the output's GEMM still runs.
    const auto weigh = [&]<bool kIsFirst>(auto fade) {
      const auto key = consumer.firsts.get().along();
      const Step step = consumer.step();
      const auto pairs =
          scores.load_pairs_during(step, [&] { start_gemm<T, V::kDepth>(block, query, key); });
      if (!kIsFirst) start_output();
      finish_gemms_but<!kIsFirst>(block);
      scores.finish(block, step, pairs, consumer.note().key_bias.values, [](auto...) {});
      consumer.firsts.release();
      softmax.weigh(block, fade);
      if (scores.has_dropout()) scores.draw_dropout(step).apply(block, 1.0f);
    };

    consumer.firsts.await();
    weigh.template operator()<true>([](const OfRows<V>&) {});  // The output is still zero.
    weights = rounded<V>(block);
    if (steps > 1) consumer.firsts.await();
#pragma unroll 1
    for (uint32_t i = 1; i < steps; ++i) {
      OfRows<V> fades;
      bool is_faded = false;
      weigh.template operator()<false>([&](const OfRows<V>& by) { fades = by, is_faded = true; });
      // Without this branch in between, ptxas would hoist the next wait above the exponentials.
      if (i + 1 < steps) consumer.firsts.await();
      finish_output();
      if (is_faded) tile::scale_rows(softmax.output, fades);
      weights = rounded<V>(block);
    }
    consumer.panels.release();
    start_output();
    finish_output();
  }
};

}  // namespace opkiln::attention::warpgroups
