// The gradient of a pair bias on warpgroups. It is backward/pair_grads.h, for heads of up to 32.
#pragma once

#include "kernels/attention/backward/two_passes.h"
#include "kernels/attention/warpgroups/producer.h"

namespace opkiln::attention::warpgroups {

template <typename V>
struct PairGrads {
  using T = typename V::T;

  Feed<V> feed;

  OPKILN_DEVICE void run(const Arguments& arguments) {
    const Attention& job = arguments.job;
    run_block(arguments, feed, [&](Consumer<V>& consumer) {
      consumer.for_each_task([&](const Task& task, uint32_t sequences) {
        Vector<Block<V>, 1> sums = {};
#pragma unroll 1
        for (uint32_t head = 0; sequences > 0 && head < count_heads(job); ++head) {
          add_head(job, later_head(task.place, head), {task.left, ~0u}, consumer, sums[0],
                   sequences);
        }
        store_square<V>(job, Place(task.place), task.left, sums);
      });
    });
  }

  OPKILN_DEVICE static void add_head(const Attention& job, const Place& place, Step step,
                                     Consumer<V>& consumer, Block<V>& sums, uint32_t sequences) {
    static_assert(V::kHasOnlyBiases, "Nothing else in the scores may differ by sequence.");
    const Scores<V> scores(job, place);
    const auto pairs = scores.load_pairs_during(step, [] {});
    SoftmaxRows source(job, place);
    tile::RowValues<Softmax, 1> upcoming;
    const auto fetch = [&] {
      for_each_row<V>(top_of<V>(place), [&](Element i, uint32_t y) {
        upcoming[i] = source[smaller(y, job.queries - 1)];
      });
    };
    fetch();
#pragma unroll 1
    for (uint32_t i = 1; i <= sequences; ++i) {
      const auto& panel = consumer.panels.await();
      const auto key = consumer.firsts.await().along();
      Block<V> weights, grads;
      start_gemm<T, V::kDepth>(weights, panel[0].along(consumer.top()), key);
      start_gemm<T, V::kDepth>(grads, panel[1].along(consumer.top()),
                               consumer.seconds.await().along());
      // The next sequence's softmax is loaded a whole step ahead, as it may come from DRAM.
      const auto rows = upcoming;
      if (i < sequences) source = source.after(job, job.pair_sums.chunks * job.heads);
      fetch();
      finish_gemms_but<0>(weights, grads);
      consumer.panels.release();
      consumer.seconds.release();
      differentiate(weights, grads, scores, step, pairs, consumer.note().key_bias.values, false,
                    [&](Element i) { return rows[i]; });
      consumer.firsts.release();
      update(sums, [&](Element i, float sum) { return fma(grads[i], weights[i], sum); });
    }
  }
};

}  // namespace opkiln::attention::warpgroups
