// The kernels around attention over a KV cache: one appends new tokens to it, and one combines the
// results of the blocks that split its keys (Flash-Decoding).
#pragma once

#include "kernels/attention/forward.h"

namespace opkiln::attention {

constexpr uint32_t kCacheThreads = 256;

// So many lanes share each chunk of a row of the output, and each loads kInFlight splits at a time.
// The kernel is as slow as its round trips, and most calls then take one.
constexpr uint32_t kCombiners = 16, kInFlight = 3;

// A part of a row's softmax, for one chunk of its columns.
struct Partial {
  float peak, total;
  Vector<float, tile::kChunk> output;

  OPKILN_DEVICE void add(const Partial& other) {
    const float was = peak;
    peak = max(peak, other.peak);
    const float own = quick_exp2(was - peak), theirs = quick_exp2(other.peak - peak);
    total = fma(total, own, other.total * theirs);
    output = map([&](float a, float b) { return fma(a, own, b * theirs); }, output, other.output);
  }
};

template <typename T>
OPKILN_DEVICE void combine(const Combine& job) {
  // No launch has 2^32 threads, so these indices do not overflow.
  uint32_t own_row = (block_index() * kCacheThreads + thread_index()) / kCombiners;
  const uint32_t x = split_off(own_row, job.chunks) * tile::kChunk;
  const uint32_t row = smaller(own_row, job.rows - 1);
  Partial sum = {-kLargest, 0.0f, {}};
#pragma unroll 1
  for (uint32_t first = thread_index() % kCombiners; first < job.splits.count;
       first += kInFlight * kCombiners) {
    Vector<Partial, kInFlight> parts;
#pragma unroll
    for (uint32_t i = 0; i < kInFlight; ++i) {
      const uint32_t split = first + i * kCombiners;
      const uint64_t at = uint64_t{row} * job.splits.count + smaller(split, job.splits.count - 1);
      const auto statistics = load<2>(job.splits.statistics + 2 * at);
      // A peak of -inf gives the last split no weight where it is loaded again.
      parts[i] = {split < job.splits.count ? statistics[0] : -kInfinity, statistics[1],
                  load<tile::kChunk>(job.splits.outputs + at * job.output.size + x)};
    }
#pragma unroll
    for (uint32_t i = 0; i < kInFlight; ++i) sum.add(parts[i]);
  }
#pragma unroll
  for (uint32_t mask = 1; mask < kCombiners; mask *= 2) sum.add(shuffle_xor(sum, mask));
  if (thread_index() % kCombiners != 0 || row != own_row) return;

  const Heads& to = job.output;
  const uint32_t head_index = divide(row, job.queries),
                 query = row - head_index * job.queries.value;
  uint32_t sequence = head_index;
  const uint32_t head = split_off(sequence, job.heads);
  const uint64_t first =
      sequence * to.sequence_stride + head * to.head_stride + uint64_t{query} * to.row_stride;
  const float normalizer = normalizer_of(sum.total);
  store(static_cast<T*>(to.address) + first + x,
        round_to<T>(map([&](float each) { return each * normalizer; }, sum.output)));
  if (x != 0) return;
  if (job.statistics) {
    store_statistics(job.statistics + uint64_t{head_index} * 2 * job.padded_queries + query,
                     job.padded_queries, sum.peak, normalizer);
  }
  if (job.lse) store(job.lse + row, log_sum_exp(sum.peak, sum.total));
}

// Copies one head of one token, and rotates it for `position` if it `rotates`. A warp takes each.
template <typename T>
OPKILN_DEVICE void copy_head(const Append& job, T* to, const T* from, uint32_t size, bool rotates,
                             uint32_t position) {
  for (uint32_t x = lane_index(); x < size; x += kWaveSize) {
    T element = load(from + x);
    if (rotates && x < 2 * job.pairs) {
      const bool is_second = job.is_interleaved ? x % 2 : x >= job.pairs;
      const uint32_t apart = job.is_interleaved ? 1 : job.pairs, first = is_second ? x - apart : x;
      const uint64_t at = uint64_t{smaller(position, job.positions - 1)} * job.pairs +
                          (job.is_interleaved ? x / 2 : first);
      const float cosine = decode(load_bits(job.cosines, at, job.angle_dtype), job.angle_dtype);
      const float sine = decode(load_bits(job.sines, at, job.angle_dtype), job.angle_dtype);
      const float other = widen(load(from + (is_second ? first : x + apart)));
      element = round_to<T>(fma(widen(element), cosine, other * (is_second ? sine : -sine)));
    }
    store(to + x, element);
  }
}

// A sequence's warps take its new keys, then its new values, and then any queries to rotate.
template <typename T>
OPKILN_DEVICE void append(const Append& job) {
  const Cache& cache = job.cache;
  const uint32_t keys = cache.appended * job.key_heads;
  uint32_t sequence = block_index() * (kCacheThreads / kWaveSize) + uniform_wave_index();
  uint32_t token =
      split_off(sequence, 2 * keys + (job.rotated_query.address ? job.queries * job.heads : 0));
  if (sequence >= job.sequences) return;
  const bool is_key = token < keys, is_query = token >= 2 * keys;
  token -= is_query ? 2 * keys : is_key ? 0 : keys;
  const uint32_t head = split_off(token, is_query ? job.heads : job.key_heads);
  const auto at = [&](const Heads& tensor, uint32_t outer, uint32_t row) {
    return static_cast<T*>(tensor.address) + outer * tensor.sequence_stride +
           head * tensor.head_stride + uint64_t{row} * tensor.row_stride;
  };
  const uint32_t length = load_index(cache.lengths + sequence, ~0u);
  if (is_query) {
    return copy_head(job, at(job.rotated_query, sequence, token), at(job.query, sequence, token),
                     job.query.size, true, length + token * job.queries_advance);
  }

  // What has no place in the cache is left out. Servers pad a batch with rows whose page is -1.
  const uint32_t position = length + token;
  if (position >= job.capacity) return;
  const uint32_t page = cache.page.value ? divide(position, cache.page) : 0;
  const uint32_t entry =
      cache.entries ? load(cache.entries + uint64_t{sequence} * cache.entries_stride + page)
                    : sequence;
  if (entry >= cache.entry_count) return;
  const uint32_t row = position - page * cache.page.value;
  if (is_key) {
    return copy_head(job, at(job.key_cache, entry, row), at(job.key, sequence, token), job.key.size,
                     job.cosines, position);
  }
  copy_head(job, at(job.value_cache, entry, row), at(job.value, sequence, token), job.value.size,
            false, 0);
}

}  // namespace opkiln::attention
