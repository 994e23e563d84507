// Decode attention: for one new token in each sequence, applies RoPE to its query and key, appends
// its key and value to the KV cache, and computes
//
//   output = softmax(query * transpose(keys) * scale + mask) * values
//
// Decoding is bound by launches and then by reading the cache, so this is one launch, in which a
// block reads each of its keys and values once. A block takes one query head of one sequence, and
// under GQA several blocks read one KV head. The block is divided into groups of `lanes` threads,
// which take turns along the positions with eight columns in each lane. Each group keeps an online
// softmax of its own, and the groups are merged at the end: split-K within a block.
#include "kernels/decode/arguments.h"
#include "kernels/portable/floats.h"
#include "kernels/portable/math.h"
#include "kernels/portable/reduce.h"

namespace opkiln {
namespace {

constexpr uint32_t kThreads = 512, kWaves = kThreads / kWaveSize;
// A lane takes kWidth columns, and at most kMaxLanes share a key.
constexpr uint32_t kWidth = 8, kMaxHeadSize = 256, kMaxLanes = kMaxHeadSize / kWidth;

using Floats = Vector<float, kWidth>;

// A lane's columns as they are loaded. The compiler would widen 16-bit values in the branch that
// loads them, and so wait for each load at once.
template <typename T>
using Words = Vector<detail::Word<kWidestAccess>::Type, kWidth * sizeof(T) / kWidestAccess>;

// Reads one head's row of a PerHeadArray as fp32. An absent array reads as zeros.
class PerHeadReader {
 public:
  OPKILN_DEVICE PerHeadReader(const PerHeadArray& array, uint32_t sequence, uint32_t head)
      : array_(array), start_(sequence * array.sequence_stride + head * array.head_stride) {}

  // Reads several elements in one trip to memory, as no branch comes between their loads.
  template <uint32_t kCount>
  OPKILN_DEVICE Vector<float, kCount> gather(const Vector<uint32_t, kCount>& indices) const {
    if (array_.address == nullptr) return {};
    if (array_.dtype == rows::kFloat32) return at<float>(indices);
    if (array_.dtype == kBoolean) {
      const auto is_seen = at<uint8_t>(indices);
      Vector<float, kCount> biases;
#pragma unroll
      for (uint32_t i = 0; i < kCount; ++i) biases[i] = is_seen[i] != 0 ? 0.0f : -kInfinity;
      return biases;
    }
    // With a branch between these two, CDNA's code for fp32 would first wait for the keys.
    const auto bits = at<Half>(indices);
    return map([&](float a, float b) { return array_.dtype == rows::kFloat16 ? a : b; }, bits,
               bit_cast<Vector<BFloat16, kCount>>(bits));
  }

  OPKILN_DEVICE float operator[](uint32_t index) const { return gather<1>({index})[0]; }

 private:
  template <typename T, uint32_t kCount>
  OPKILN_DEVICE Vector<T, kCount> at(const Vector<uint32_t, kCount>& indices) const {
    Vector<T, kCount> elements;
#pragma unroll
    for (uint32_t i = 0; i < kCount; ++i) {
      elements[i] = load(static_cast<const T*>(array_.address) + start_ + indices[i]);
    }
    return elements;
  }

  const PerHeadArray& array_;
  uint64_t start_;
};

// Returns one column of a head after RoPE. Each thread loads its column's partner itself, because a
// shuffle would tie the head size to the warp size.
template <typename T>
OPKILN_DEVICE float with_rope(const Decode& op, const T* head, uint32_t sequence, uint32_t column) {
  const float own = widen(load(head + column));
  if (column >= 2 * op.pairs) return own;
  const bool is_second = op.is_interleaved ? column % 2 != 0 : column >= op.pairs;
  const uint32_t apart = op.is_interleaved ? 1 : op.pairs;
  const uint32_t pair = op.is_interleaved ? column / 2 : is_second ? column - apart : column;
  const float partner = widen(load(head + (is_second ? column - apart : column + apart)));
  const float turned =
      (is_second ? partner : -partner) * PerHeadReader(op.sines, sequence, 0)[pair];
  return fma(own, PerHeadReader(op.cosines, sequence, 0)[pair], turned);
}

// A lane's eight columns of the key and value at one position, and the mask's bias there.
template <typename T>
struct CacheEntry {
  Vector<T, kWidth> key, value;
  float bias;
};

// A group's online softmax over the positions that it has seen. `accumulator` has this lane's
// columns of the weighted sum of their values, not yet divided by `row_sum`.
struct OnlineSoftmax {
  // The maximum starts finite, so that a masked position gets the weight zero and not NaN.
  float row_max = -kLargest;
  float row_sum = 0.0f;
  Floats accumulator = {};

  OPKILN_DEVICE void rescale_to(float to) {
    const float factor = exp2((row_max - to) * kLog2E);
    row_max = to;
    row_sum *= factor;
    accumulator = map([&](float sum) { return sum * factor; }, accumulator);
  }

  template <typename T, uint32_t kCount>
  OPKILN_DEVICE void accumulate(const Decode& op, const Floats& query,
                                const CacheEntry<T> (&entries)[kCount]) {
    Vector<float, kCount> scores = {};
#pragma unroll
    for (uint32_t i = 0; i < kCount; ++i) {
      const Floats key = widen(entries[i].key);
#pragma unroll
      for (uint32_t c = 0; c < kWidth; ++c) scores[i] = fma(query[c], key[c], scores[i]);
    }
    // On CDNA, clang would pair two keys for packed FMAs, by moves that wait for each one's load.
    if constexpr (kIsSame<T, float>) scores = opaque(scores);
    for (uint32_t mask = op.lanes / 2; mask > 0; mask /= 2) {
      scores = Sum{}(scores, shuffle_xor(scores, mask));
    }
    float new_max = row_max;
#pragma unroll
    for (uint32_t i = 0; i < kCount; ++i) {
      scores[i] = fma(scores[i], op.scale, entries[i].bias);
      new_max = max(new_max, scores[i]);
    }
    rescale_to(new_max);
#pragma unroll
    for (uint32_t i = 0; i < kCount; ++i) {
      const float weight = exp2((scores[i] - row_max) * kLog2E);
      row_sum += weight;
      accumulator = map([&](float v, float sum) { return fma(weight, v, sum); }, entries[i].value,
                        accumulator);
    }
  }
};

// Merges the groups' softmaxes, and writes the head's output. If every position was masked, the
// output is zero.
template <typename T>
OPKILN_DEVICE void finish(const Decode& op, OnlineSoftmax softmax) {
  softmax.rescale_to(block_reduce<kThreads>(softmax.row_max, Max{}));
  const bool leads_group = (thread_index() & (op.lanes - 1)) == 0;
  const float row_sum = block_reduce<kThreads>(leads_group ? softmax.row_sum : 0.0f, Sum{});
  for (uint32_t mask = op.lanes; mask < kWaveSize; mask *= 2) {
    softmax.accumulator = Sum{}(softmax.accumulator, shuffle_xor(softmax.accumulator, mask));
  }
  struct Partials {
    Floats of_wave[kWaves][kMaxLanes];
  };
  Partials& partials = shared<Partials>();
  if (lane_index() < op.lanes) partials.of_wave[wave_index()][lane_index()] = softmax.accumulator;
  block_barrier();

  const uint32_t column = thread_index();
  if (column >= op.head_size) return;
  float sum = 0.0f;
  for (const auto& of_wave : partials.of_wave) sum += of_wave[column / kWidth][column % kWidth];
  T* const output = static_cast<T*>(op.output) + uint64_t{block_index()} * op.head_size;
  store(output + column, round_to<T>(row_sum == 0.0f ? 0.0f : sum / row_sum));
}

template <typename T>
OPKILN_DEVICE void decode(const Decode& op) {
  const uint32_t sequence = block_index() / op.heads, head = block_index() % op.heads;
  const uint32_t heads_per_key = op.heads / op.key_heads, key_head = head / heads_per_key;
  const uint64_t in_cache = (uint64_t{sequence} * op.key_heads + key_head) * op.head_stride;
  T* const keys = static_cast<T*>(op.keys) + in_cache;
  T* const values = static_cast<T*>(op.values) + in_cache;

  // Under GQA, the query heads that share a KV head are in different blocks, which cannot wait for
  // each other. So one of them stores the new key and value, and each uses its own copy in shared
  // memory.
  struct Token {
    Floats query[kMaxLanes];
    Vector<T, kWidth> key[kMaxLanes], value[kMaxLanes];
  };
  Token& token = shared<Token>();
  if (const uint32_t column = thread_index(); column < op.lanes * kWidth) {
    const auto head_at = [&](uint32_t index) {
      const uint64_t first = uint64_t{sequence} * (op.heads + 2 * op.key_heads);
      return static_cast<const T*>(op.token) + (first + index) * op.head_size;
    };
    float query = 0.0f;
    T key = {}, value = {};
    if (column < op.head_size) {
      query = with_rope(op, head_at(head), sequence, column);
      key = round_to<T>(with_rope(op, head_at(op.heads + key_head), sequence, column));
      value = load(head_at(op.heads + op.key_heads + key_head) + column);
      if (head % heads_per_key == 0) {
        store(keys + uint64_t{op.past} * op.padded_size + column, key);
        store(values + uint64_t{op.past} * op.padded_size + column, value);
      }
    }
    token.query[column / kWidth][column % kWidth] = query;
    token.key[column / kWidth][column % kWidth] = key;
    token.value[column / kWidth][column % kWidth] = value;
  }
  block_barrier();

  const uint32_t group = thread_index() / op.lanes, groups = kThreads / op.lanes;
  const uint32_t lane = thread_index() - group * op.lanes;
  const Floats query = token.query[lane];
  const PerHeadReader mask(op.mask, sequence, head);
  OnlineSoftmax softmax;
  const CacheEntry<T> newest[] = {
      {token.key[lane], token.value[lane], group == 0 ? mask[op.past] : -kInfinity}};
  softmax.accumulate(op, query, newest);

  // One block has a whole head to read, so each lane keeps 128 bytes in flight.
  constexpr uint32_t kInFlight = 128 / (2 * kWidth * sizeof(T));
  for (uint32_t start = op.first; start < op.past; start += kInFlight * groups) {
    Vector<Words<T>, kInFlight> key_words = {}, value_words = {};
    Vector<uint32_t, kInFlight> in_mask;
#pragma unroll
    for (uint32_t i = 0; i < kInFlight; ++i) {
      const uint32_t position = start + i * groups + group;
      in_mask[i] = position < op.past ? position : op.past;
      if (position >= op.past || lane * kWidth >= op.padded_size) continue;
      const uint64_t offset = uint64_t{position} * op.padded_size + lane * kWidth;
      key_words[i] = bit_cast<Words<T>>(load<kWidth>(keys + offset));
      value_words[i] = bit_cast<Words<T>>(load<kWidth>(values + offset));
    }
    const auto biases = mask.gather(in_mask);
    CacheEntry<T> entries[kInFlight];
#pragma unroll
    for (uint32_t i = 0; i < kInFlight; ++i) {
      entries[i].key = bit_cast<Vector<T, kWidth>>(opaque(key_words[i]));
      entries[i].value = bit_cast<Vector<T, kWidth>>(opaque(value_words[i]));
      entries[i].bias = in_mask[i] < op.past ? biases[i] : -kInfinity;
    }
    softmax.accumulate(op, query, entries);
  }
  finish<T>(op, softmax);
}

}  // namespace

#define OPKILN_DECODE_KERNEL(name, T)                \
  OPKILN_GEOMETRY(name, columns_in_lane, kWidth)     \
  OPKILN_GEOMETRY(name, max_head_size, kMaxHeadSize) \
  OPKILN_KERNEL(name, kThreads, Decode) { decode<T>(arguments); }

OPKILN_DECODE_KERNEL(decode_float32, float)
OPKILN_DECODE_KERNEL(decode_float16, Half)
OPKILN_DECODE_KERNEL(decode_bfloat16, BFloat16)

}  // namespace opkiln
