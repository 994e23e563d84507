// Attention for one new token in each sequence: rotates it, appends it to the cache, and attends.
//
// Generating is bound by launches and then by reading the cache, so this is one launch that reads
// each key and value once. A block takes one head. Its teams of lanes take turns along the
// positions, each with a softmax of its own, and are merged at the end.
#include "kernels/decode/arguments.h"
#include "kernels/portable/floats.h"
#include "kernels/portable/math.h"
#include "kernels/portable/reduce.h"

namespace opkiln {
namespace {

constexpr uint32_t kThreads = 512, kWaves = kThreads / kWaveSize;
constexpr uint32_t kWidth = 8, kMaxLanes = 32;  // ops/_decode.py is told the same.

using Floats = Vector<float, kWidth>;

// One head's row of a Table.
class Entries {
 public:
  OPKILN_DEVICE Entries(const Table& table, uint32_t sequence, uint32_t head)
      : table_(table), start_(sequence * table.sequence_stride + head * table.head_stride) {}

  OPKILN_DEVICE float operator[](uint32_t index) const {
    if (table_.address == nullptr) return 0.0f;
    if (table_.dtype == rows::kFloat32) return at<float>(index);
    if (table_.dtype == kBoolean) return at<uint8_t>(index) != 0 ? 0.0f : -kInfinity;
    const Half bits = at<Half>(index);
    return table_.dtype == rows::kFloat16 ? widen(bits) : widen(bit_cast<BFloat16>(bits));
  }

 private:
  template <typename T>
  OPKILN_DEVICE T at(uint32_t index) const {
    return load(static_cast<const T*>(table_.address) + start_ + index);
  }

  const Table& table_;
  uint64_t start_;
};

// Each thread reads its column's partner itself. A shuffle would tie the head's size to the wave's.
template <typename T>
OPKILN_DEVICE float rotated(const Decode& op, const T* head, uint32_t sequence, uint32_t column) {
  const float own = widen(load(head + column));
  if (column >= 2 * op.pairs) return own;
  const bool is_second = op.is_interleaved ? column % 2 != 0 : column >= op.pairs;
  const uint32_t apart = op.is_interleaved ? 1 : op.pairs;
  const uint32_t pair = op.is_interleaved ? column / 2 : is_second ? column - apart : column;
  const float partner = widen(load(head + (is_second ? column - apart : column + apart)));
  const float turned = (is_second ? partner : -partner) * Entries(op.sines, sequence, 0)[pair];
  return fma(own, Entries(op.cosines, sequence, 0)[pair], turned);
}

// What a lane has of one position.
template <typename T>
struct Position {
  Vector<T, kWidth> key, value;
  float bias;
};

// A team's softmax over the positions that it has seen, and this lane's columns of their values.
struct Running {
  float peak = -kLargest;  // Finite, so that a hidden position has a weight of zero and not NaN.
  float total = 0.0f;
  Floats sums = {};

  OPKILN_DEVICE void raise_peak(float to) {
    const float factor = exp2((peak - to) * kLog2E);
    peak = to;
    total *= factor;
    sums = map([&](float sum) { return sum * factor; }, sums);
  }

  template <typename T, uint32_t kCount>
  OPKILN_DEVICE void see(const Decode& op, const Floats& query, const Position<T> (&seen)[kCount]) {
    Vector<float, kCount> scores = {};
#pragma unroll
    for (uint32_t i = 0; i < kCount; ++i) {
      const Floats key = widen(seen[i].key);
#pragma unroll
      for (uint32_t c = 0; c < kWidth; ++c) scores[i] = fma(query[c], key[c], scores[i]);
    }
    for (uint32_t mask = op.lanes / 2; mask > 0; mask /= 2) {
      scores = Sum{}(scores, shuffle_xor(scores, mask));
    }
    float highest = peak;
#pragma unroll
    for (uint32_t i = 0; i < kCount; ++i) {
      scores[i] = fma(scores[i], op.scale, seen[i].bias);
      highest = max(highest, scores[i]);
    }
    raise_peak(highest);
#pragma unroll
    for (uint32_t i = 0; i < kCount; ++i) {
      const float weight = exp2((scores[i] - peak) * kLog2E);
      total += weight;
      sums = map([&](float v, float sum) { return fma(weight, v, sum); }, seen[i].value, sums);
    }
  }
};

// Merges the teams, and writes the head's output. If every position was hidden, that is zero.
template <typename T>
OPKILN_DEVICE void finish(const Decode& op, Running running) {
  running.raise_peak(block_reduce<kThreads>(running.peak, Max{}));
  const bool leads_team = (thread_index() & (op.lanes - 1)) == 0;
  const float total = block_reduce<kThreads>(leads_team ? running.total : 0.0f, Sum{});
  for (uint32_t mask = op.lanes; mask < kWaveSize; mask *= 2) {
    running.sums = Sum{}(running.sums, shuffle_xor(running.sums, mask));
  }
  struct Partials {
    Floats of_wave[kWaves][kMaxLanes];
  };
  Partials& partials = shared<Partials>();
  if (lane_index() < op.lanes) partials.of_wave[wave_index()][lane_index()] = running.sums;
  block_barrier();

  const uint32_t column = thread_index();
  if (column >= op.head_size) return;
  float sum = 0.0f;
  for (const auto& of_wave : partials.of_wave) sum += of_wave[column / kWidth][column % kWidth];
  T* const output = static_cast<T*>(op.output) + uint64_t{block_index()} * op.head_size;
  store(output + column, Vector<T, 1>{round_to<T>(total == 0.0f ? 0.0f : sum / total)});
}

template <typename T>
OPKILN_DEVICE void decode(const Decode& op) {
  const uint32_t sequence = block_index() / op.heads, head = block_index() % op.heads;
  const uint32_t group = op.heads / op.key_heads, key_head = head / group;
  const uint64_t in_cache = (uint64_t{sequence} * op.key_heads + key_head) * op.head_stride;
  T* const keys = static_cast<T*>(op.keys) + in_cache;
  T* const values = static_cast<T*>(op.values) + in_cache;

  // Heads that share a key are different blocks, which cannot wait for each other. So one of them
  // stores the new key and value, and each keeps its own copy.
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
      query = rotated(op, head_at(head), sequence, column);
      key = round_to<T>(rotated(op, head_at(op.heads + key_head), sequence, column));
      value = load(head_at(op.heads + op.key_heads + key_head) + column);
      if (head % group == 0) {
        store(keys + uint64_t{op.past} * op.padded_size + column, Vector<T, 1>{key});
        store(values + uint64_t{op.past} * op.padded_size + column, Vector<T, 1>{value});
      }
    }
    token.query[column / kWidth][column % kWidth] = query;
    token.key[column / kWidth][column % kWidth] = key;
    token.value[column / kWidth][column % kWidth] = value;
  }
  block_barrier();

  const uint32_t team = thread_index() / op.lanes, teams = kThreads / op.lanes;
  const uint32_t lane = thread_index() - team * op.lanes;
  const Floats query = token.query[lane];
  const Entries mask(op.mask, sequence, head);
  Running running;
  const Position<T> newest[] = {
      {token.key[lane], token.value[lane], team == 0 ? mask[op.past] : -kInfinity}};
  running.see(op, query, newest);

  // One block has a whole head to read, so each lane keeps 128 bytes in flight.
  constexpr uint32_t kInFlight = 128 / (2 * kWidth * sizeof(T));
  for (uint32_t start = op.first; start < op.past; start += kInFlight * teams) {
    Position<T> seen[kInFlight] = {};
#pragma unroll
    for (uint32_t i = 0; i < kInFlight; ++i) {
      const uint32_t position = start + i * teams + team;
      if (position >= op.past || lane * kWidth >= op.padded_size) continue;
      const uint64_t offset = uint64_t{position} * op.padded_size + lane * kWidth;
      seen[i].key = load<kWidth>(keys + offset);
      seen[i].value = load<kWidth>(values + offset);
    }
#pragma unroll
    for (uint32_t i = 0; i < kInFlight; ++i) {
      const uint32_t position = start + i * teams + team;
      seen[i].bias = position < op.past ? mask[position] : -kInfinity;
    }
    running.see(op, query, seen);
  }
  finish<T>(op, running);
}

}  // namespace

OPKILN_KERNEL(decode_float32, kThreads, Decode) { decode<float>(arguments); }
OPKILN_KERNEL(decode_float16, kThreads, Decode) { decode<Half>(arguments); }
OPKILN_KERNEL(decode_bfloat16, kThreads, Decode) { decode<BFloat16>(arguments); }

}  // namespace opkiln
