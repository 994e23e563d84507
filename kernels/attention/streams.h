// What the main loop streams through shared memory (LDS): keys and values past a panel of queries,
// or queries and their gradients past a panel of keys.
#pragma once

#include "kernels/attention/scores.h"

namespace opkiln::attention {

template <typename V, bool kSumsAlong, bool kSumsDown>
using StagedStep = tile::Staged<typename V::T, V::kThreads, V::kStep, V::kDepth, kSumsAlong,
                                kSumsDown ? V::kSums : 0>;

// One number for each of a step's columns. Every thread loads one, so that no branch is needed.
template <typename V>
struct alignas(16) StagedFloats {
  float values[V::kStep];

  OPKILN_DEVICE static uint32_t own_index(uint32_t first, uint32_t count) {
    return smaller(first + vendor::keep_in_loop(thread_index()) % V::kStep, count - 1);
  }
  // A lone warp takes them in several parts, each at its own `offset`.
  OPKILN_DEVICE void land(float value, uint32_t offset = 0) {
    if (thread_index() < V::kStep) values[offset + thread_index()] = value;
  }
};

// The keys' bias, which is read in place, in any dtype.
template <typename V>
class KeyBias {
 public:
  OPKILN_DEVICE KeyBias(const Attention& job, const Place& place)
      : job_(job), count_(place.keys.count) {
    if (!V::kIsPlain && job.key_bias.address) {
      dtype_ = job.key_bias.dtype;
      const uint32_t bytes = dtype_ == kFloat32 ? 4 : dtype_ == kBool ? 1 : 2;
      row_ = static_cast<const char*>(job.key_bias.address) + place.offset_in(job.key_bias) * bytes;
    }
  }

  // It may also read the sequence that is so many after this one.
  OPKILN_DEVICE uint32_t fetch(uint32_t first, uint32_t sequence = 0) const {
    if (dtype_ == kAbsent) return 0;
    const Numbers& bias = job_.key_bias;
    return load_bits(row_,
                     sequence * bias.sequence_stride +
                         uint64_t{StagedFloats<V>::own_index(first, count_)} * bias.stride,
                     dtype_);
  }

  OPKILN_DEVICE void land(StagedFloats<V>& staged, uint32_t bits, uint32_t offset = 0) const {
    if (dtype_ != kAbsent && uniform_wave_index() * kWaveSize < V::kStep) {
      staged.land(decode_bias(bits, dtype_, job_.lowest_bias) * kLog2E, offset);
    }
  }

 private:
  static constexpr uint32_t kAbsent = ~0u;

  const Attention& job_;
  const uint32_t count_;
  uint32_t dtype_ = kAbsent;
  const char* row_ = nullptr;
};

// The forward pass sums down the values, and the backward pass down the keys.
template <typename V, bool kIsForward>
class KeyStream {
  using T = typename V::T;
  using Keys = StagedStep<V, true, !kIsForward>;
  using Values = StagedStep<V, !kIsForward, kIsForward>;

 public:
  struct Stage {
    Keys key;
    Values value;
    StagedFloats<V> bias;
  };
  struct Loads {
    uint32_t bias;
    typename Keys::Loads key;
    typename Values::Loads value;
  };

  OPKILN_DEVICE KeyStream(const Attention& job, Place place)
      : job_(job), bias_(job, place), first_sum_(first_sum<V>(place)) {
    if (const Cache& cache = job.cache; V::kIsCached && cache.entries) {
      const uint32_t* entry = cache.entries + uint64_t{place.sequence} * cache.entries_stride;
      table_ = cache.page.value ? entry : nullptr;
      first_seen_ = band_of<V>(job, place).first(0);
      place.sequence = table_ ? 0 : load_index(entry, cache.entry_count - 1);
    }
    key_ = key_rows<V>(job.key, place);
    value_ = key_rows<V>(job.value, place);
  }

  OPKILN_DEVICE Loads fetch(Stage& stage, Step step) const {
    const uint32_t first = step.left;
    const uint32_t bias = bias_.fetch(first);
    Rows<T> key = key_, value = value_;
    if (V::kIsCached && table_) {
      const Attention& job = reread(job_);
      const PagedRows<T> paged_key = {key, job.cache, table_, job.key.sequence_stride, first_seen_};
      const PagedRows<T> paged_value = {value, job.cache, table_, job.value.sequence_stride,
                                        first_seen_};
      if (job.cache.page.value % V::kStep != 0) {
        return {bias, stage.key.fetch(paged_key, first), stage.value.fetch(paged_value, first)};
      }
      key = paged_key.around(first);
      value = paged_value.around(first);
    }
    return {bias, stage.key.fetch(key, first), stage.value.fetch(value, first)};
  }

  OPKILN_DEVICE void land(Stage& stage, const Loads& loads) const {
    stage.key.land(loads.key, first_sum_);
    stage.value.land(loads.value, first_sum_);
    bias_.land(stage.bias, loads.bias);
  }

 private:
  const Attention& job_;
  const KeyBias<V> bias_;
  const uint32_t first_sum_;
  const uint32_t* table_ = nullptr;
  uint32_t first_seen_ = 0;
  Rows<T> key_, value_;
};

// What the backward pass knows of a query's softmax.
struct Softmax {
  float peak, normalizer, delta;
  float huge_peak = 0.0f;  // A further peak, which is subtracted from a score once that is rounded.
};

// A plain pass saves a multiply by taking the normalizer into the peak. A huge peak would round
// that away, so it is kept apart, in the normalizer's place.
template <typename V>
class StagedSoftmax {
 public:
  OPKILN_DEVICE void land(Softmax own, uint32_t offset = 0) {
    if constexpr (V::kIsPlain) {
      own.huge_peak = is_huge(own.peak) ? own.peak : 0.0f;
      own.peak = (is_huge(own.peak) ? 0.0f : own.peak) - quick_log2(own.normalizer);
    }
    peaks_.land(own.peak, offset);
    others_.land(V::kIsPlain ? own.huge_peak : own.normalizer, offset);
    deltas_.land(own.delta, offset);
  }

  OPKILN_DEVICE bool has_huge_peak() const {
    if constexpr (!V::kIsPlain) return false;
    bool is_any_huge = false;
#pragma unroll
    for (uint32_t i = 0; i < V::kStep; i += kWaveSize)
      is_any_huge |= others_.values[i + lane_index()] != 0.0f;
    return vendor::ballot(is_any_huge);
  }

  // Returns a function from an element of the scores to its Softmax, where the rows are keys.
  OPKILN_DEVICE auto columns_from(uint32_t first) const {
    return [this, first](Element i) {
      return get([&](const float* all) { return of_column(all + first, i.n, i.c); });
    };
  }

  // `read(floats)` picks the query from an array of them all.
  template <typename Read>
  OPKILN_DEVICE Softmax get(Read read) const {
    const float peak = read(peaks_.values), other = read(others_.values),
                delta = read(deltas_.values);
    return V::kIsPlain ? Softmax{peak, 1.0f, delta, other} : Softmax{peak, other, delta};
  }

 private:
  StagedFloats<V> peaks_, others_, deltas_;
};

struct SoftmaxRows {
  const float *peaks, *deltas;
  uint32_t padded_queries;

  OPKILN_DEVICE SoftmaxRows(const Attention& job, const Place& place)
      : peaks(place.peaks(job)),
        deltas(place.rows_of(job.deltas, job)),
        padded_queries(job.padded_queries) {}

  OPKILN_DEVICE SoftmaxRows after(const Attention& job, uint32_t heads) const {
    SoftmaxRows rows = *this;
    rows.peaks += uint64_t{heads} * (2 * padded_queries);
    rows.deltas += uint64_t{heads} * job.queries;
    return rows;
  }

  OPKILN_DEVICE Softmax operator[](uint32_t y) const {
    return {load(peaks + y), load(peaks + (padded_queries + y)), load(deltas + y)};
  }
};

template <typename V>
class QueryStream {
  using Queries = StagedStep<V, true, true>;

 public:
  struct Stage {
    Queries query, output_grad;
    StagedSoftmax<V> softmax;
  };
  struct Loads {
    Softmax softmax;
    typename Queries::Loads query, output_grad;
  };

  OPKILN_DEVICE QueryStream(const Attention& job, const Place& place)
      : query_(query_rows<V>(job, job.query, place)),
        output_grad_(query_rows<V>(job, job.output_grad, place)),
        softmax_(job, place),
        first_sum_(first_sum<V>(place)) {}

  OPKILN_DEVICE Loads fetch(Stage& stage, Step step) const {
    const uint32_t first = step.left;
    return {softmax_[StagedFloats<V>::own_index(first, query_.count)],
            stage.query.fetch(query_, first), stage.output_grad.fetch(output_grad_, first)};
  }

  OPKILN_DEVICE void land(Stage& stage, const Loads& loads) const {
    stage.query.land(loads.query, first_sum_);
    stage.output_grad.land(loads.output_grad, first_sum_);
    stage.softmax.land(loads.softmax);
  }

 private:
  const Rows<typename V::T> query_, output_grad_;
  const SoftmaxRows softmax_;
  const uint32_t first_sum_;
};

}  // namespace opkiln::attention
