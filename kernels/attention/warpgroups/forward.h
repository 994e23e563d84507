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

// A consumer's main loop over one panel.
template <typename V>
class ForwardLoop {
  static_assert(V::kStages >= 2, "It awaits a step's keys before it releases the last values.");
  using T = typename V::T;

 public:
  OPKILN_DEVICE ForwardLoop(Consumer<V>& consumer, const Scores<V>& scores,
                            OnlineSoftmax<V>& softmax)
      : consumer_(consumer),
        scores_(scores),
        softmax_(softmax),
        query_(consumer.panels.await()[0].along(consumer.top())) {}

  OPKILN_DEVICE void run(uint32_t steps) {
    consumer_.firsts.await();
    weigh</*kIsFirst=*/true>([](const OfRows<V>&) {});  // There is no output to fade yet.
    weights_ = rounded<V>(block_);
    if (steps > 1) consumer_.firsts.await();
#pragma unroll 1
    for (uint32_t i = 1; i < steps; ++i) {
      OfRows<V> fades;
      bool is_faded = false;
      weigh</*kIsFirst=*/false>([&](const OfRows<V>& by) { fades = by, is_faded = true; });
      // Without this branch in between, ptxas would hoist the next wait above the exponentials.
      if (i + 1 < steps) consumer_.firsts.await();
      finish_output();
      if (is_faded) tile::scale_rows(softmax_.output, fades);
      weights_ = rounded<V>(block_);
    }
    consumer_.panels.release();
    start_output();
    finish_output();
  }

 private:
  // Leaves a step's weights in `block_`. Unless it is the first, the output's GEMM then still runs.
  template <bool kIsFirst, typename Fade>
  OPKILN_DEVICE void weigh(Fade fade) {
    const auto key = consumer_.firsts.get().along();
    const Step step = consumer_.step();
    const auto pairs =
        scores_.load_pairs_during(step, [&] { start_gemm<T, V::kDepth>(block_, query_, key); });
    if (!kIsFirst) start_output();
    finish_gemms_but<!kIsFirst>(block_);
    scores_.finish(block_, step, pairs, consumer_.note().key_bias.values, [](auto...) {});
    consumer_.firsts.release();
    softmax_.weigh(block_, fade);
    if (scores_.has_dropout()) scores_.draw_dropout(step).apply(block_, 1.0f);
  }

  OPKILN_DEVICE void start_output() {
    start_adding<T, V::kTiles>(softmax_.output, weights_, consumer_.seconds.await().down());
  }

  OPKILN_DEVICE void finish_output() {
    finish_gemms_but<0>(softmax_.output);
    consumer_.seconds.release();
  }

  Consumer<V>& consumer_;
  const Scores<V>& scores_;
  OnlineSoftmax<V>& softmax_;
  const typename Feed<V>::Panel::template View<false> query_;
  Block<V> block_;
  tile::InRegisters<T, 1, V::kTiles> weights_;  // Those of the step before `block_`.
};

template <typename V>
struct Forward {
  Feed<V> feed;

  OPKILN_DEVICE void run(const Arguments& arguments) {
    const Attention& job = arguments.job;
    run_block(arguments, feed, [&](Consumer<V>& consumer) {
      consumer.for_each_task([&](const Task& task, uint32_t steps) {
        const Scores<V> scores(job, task.place);
        OnlineSoftmax<V> softmax(scores.scale());
        if (steps > 0) ForwardLoop<V>(consumer, scores, softmax).run(steps);
        store_results(job, Place(task.place), softmax, scores.dropout_scale());
      });
    });
  }
};

}  // namespace opkiln::attention::warpgroups
