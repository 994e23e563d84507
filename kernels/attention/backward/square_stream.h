// What pair_grads.h streams through shared memory (LDS): all four operands of one square of the
// scores, for one sequence after another.
#pragma once

#include "kernels/attention/streams.h"

namespace opkiln::attention {

template <typename V>
class SquareStream {
  using T = typename V::T;
  using Keys = StagedStep<V, true, false>;
  // The queries' softmax is staged as the pass by keys stages a step of them.
  struct ByQuery : V {
    static constexpr uint32_t kStep = V::kPanel;
  };

 public:
  static constexpr uint32_t kWidth = V::kDepth * tile::kSize;

  struct Stage {
    StagedPanel<V> query, output_grad;
    Keys key, value;
    StagedSoftmax<ByQuery> softmax;
    StagedFloats<V> bias;
  };
  struct Loads {
    Softmax softmax;
    uint32_t bias, column;
    typename StagedPanel<V>::Loads query, output_grad;
    typename Keys::Loads key, value;
  };
  // Some columns of the sequence that is so many after the first.
  struct Item {
    uint32_t sequence, column;
  };

  OPKILN_DEVICE SquareStream(const Attention& job, const Place& place, uint32_t left)
      : job_(job),
        top_(place.panel * V::kPanel),
        left_(left),
        softmax_(job, place),
        bias_(job, place),
        query_(opaque(query_rows<V>(job, job.query, place).address)),
        output_grad_(opaque(query_rows<V>(job, job.output_grad, place).address)),
        key_(opaque(key_rows<V>(job.key, place).address)),
        value_(opaque(key_rows<V>(job.value, place).address)) {}

  OPKILN_DEVICE Loads fetch(Stage& stage, Item item) const {
    const Attention& job = reread(job_);
    const auto rows = [&](char* first, const Heads& tensor, uint32_t count) {
      return Rows<T>{first + item.sequence * (2 * tensor.sequence_stride), 2 * tensor.row_stride,
                     count, tensor.size};
    };
    const uint32_t query = StagedFloats<ByQuery>::own_index(top_, job.queries);
    return {
        softmax_.after(job, item.sequence * job.heads)[query],
        bias_.fetch(left_, item.sequence),
        item.column,
        stage.query.template fetch<true>(rows(query_, job.query, job.queries), top_, item.column),
        stage.output_grad.template fetch<true>(rows(output_grad_, job.output_grad, job.queries),
                                               top_, item.column),
        stage.key.fetch(rows(key_, job.key, job.keys), left_, item.column),
        stage.value.fetch(rows(value_, job.value, job.keys), left_, item.column)};
  }

  OPKILN_DEVICE void land(Stage& stage, const Loads& loads) const {
    const uint32_t x = loads.column + StagedPanel<V>::own_column();
    stage.query.land(loads.query, 0, x < reread(job_).query.size);
    stage.output_grad.land(loads.output_grad, 0, x < reread(job_).value.size);
    stage.key.land(loads.key);
    stage.value.land(loads.value);
    stage.softmax.land(loads.softmax);
    bias_.land(stage.bias, loads.bias);
  }

 private:
  const Attention& job_;
  const uint32_t top_, left_;
  const SoftmaxRows softmax_;
  const KeyBias<V> bias_;
  // These are opaque, which keeps them out of AMD's scalar registers. Those are all taken.
  char *const query_, *const output_grad_, *const key_, *const value_;
};

}  // namespace opkiln::attention
