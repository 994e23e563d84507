// RoPE (rotary position embedding) of the queries and the keys, in one launch. Each pair of a
// head's columns rotates by an angle of its token's:
//
//   (x, y) -> (x * cos - y * sin, y * cos + x * sin)
//
// A thread takes two vectors, which hold whole pairs, of one or a few heads of one token.
// Neighbouring threads take neighbouring vectors and heads.
#include "kernels/portable/floats.h"
#include "kernels/portable/lanes.h"
#include "kernels/portable/math.h"
#include "kernels/rope/arguments.h"

namespace opkiln {

template <uint32_t kWidth>
using Floats = Vector<float, kWidth>;

constexpr uint32_t kThreads = 128;

// Nearly every model rotates the whole of a head, and pairs its two halves. A kernel for that alone
// is so short that a thread can take one head, and such small blocks fill and drain the GPU
// soonest. The general kernels share their choices of columns and their tables between several
// heads.
template <bool kIsHalves>
constexpr uint32_t kHeadsInThread = kIsHalves ? 1 : 4;

template <uint32_t kWidth>
struct Pairs {
  Floats<kWidth> x, y;
};

// Sorts two vectors, as they lie in a head, into the first and the second members of their pairs.
template <uint32_t kWidth>
OPKILN_DEVICE Pairs<kWidth> paired(const Pairs<kWidth>& vectors, bool is_interleaved) {
  if (!is_interleaved) return vectors;
  const auto columns = bit_cast<Floats<2 * kWidth>>(vectors);
  Pairs<kWidth> pairs;
#pragma unroll
  for (uint32_t i = 0; i < kWidth; ++i) {
    pairs.x[i] = columns[2 * i];
    pairs.y[i] = columns[2 * i + 1];
  }
  return pairs;
}

template <uint32_t kWidth>
OPKILN_DEVICE Pairs<kWidth> unpaired(const Pairs<kWidth>& pairs, bool is_interleaved) {
  if (!is_interleaved) return pairs;
  Floats<2 * kWidth> columns;
#pragma unroll
  for (uint32_t i = 0; i < kWidth; ++i) {
    columns[2 * i] = pairs.x[i];
    columns[2 * i + 1] = pairs.y[i];
  }
  return bit_cast<Pairs<kWidth>>(columns);
}

// Two vectors as they were loaded. Until they are widened, nothing waits for the loads.
template <typename T, uint32_t kWidth>
class Loaded {
 public:
  OPKILN_DEVICE void read(const T* first, const T* second) {
    words_[0] = load<kWords>(reinterpret_cast<const Word*>(first));
    words_[1] = load<kWords>(reinterpret_cast<const Word*>(second));
  }

  OPKILN_DEVICE Vector<T, kWidth> operator[](uint32_t i) const {
    return bit_cast<Vector<T, kWidth>>(words_[i]);
  }

  OPKILN_DEVICE Pairs<kWidth> pairs(bool is_interleaved) const {
    return paired<kWidth>({widen((*this)[0]), widen((*this)[1])}, is_interleaved);
  }

 private:
  using Word = typename detail::Word<kWidth == 1 ? sizeof(T) : 4>::Type;
  static constexpr uint32_t kWords = sizeof(T) * kWidth / sizeof(Word);

  Vector<Word, kWords> words_[2] = {};
};

template <uint32_t kWidth>
OPKILN_DEVICE Pairs<kWidth> rotated(const Pairs<kWidth>& pairs, const Pairs<kWidth>& cosines,
                                    const Pairs<kWidth>& sines, bool is_transposed) {
  Pairs<kWidth> result;
#pragma unroll
  for (uint32_t i = 0; i < kWidth; ++i) {
    const float x_from_y = is_transposed ? sines.y[i] : -sines.x[i];
    const float y_from_x = is_transposed ? -sines.x[i] : sines.y[i];
    result.x[i] = fma(pairs.x[i], cosines.x[i], pairs.y[i] * x_from_y);
    result.y[i] = fma(pairs.y[i], cosines.y[i], pairs.x[i] * y_from_x);
  }
  return result;
}

// kWidth divides the pairs and the head's size. If it is more than 1, the heads are dense, and they
// and the tables are aligned.
template <typename T, typename Entry, uint32_t kWidth, bool kIsHalves>
OPKILN_DEVICE void rope(const Rope& op) {
  const uint32_t thread = block_index() * kThreads + thread_index();
  if (thread >= op.threads) return;
  const uint32_t teams = op.query.teams + op.key.teams, team_of_grid = thread / op.threads_in_team;
  const uint32_t token_of_grid = team_of_grid / teams, team = team_of_grid % teams;
  const uint32_t batch = token_of_grid / op.tokens, token = token_of_grid % op.tokens;
  const uint32_t pair = thread % op.threads_in_team * kWidth;
  const bool is_interleaved = !kIsHalves && op.is_interleaved;
  const bool rotates = kIsHalves || pair < op.pairs, is_in_halves = rotates && !is_interleaved;
  const uint32_t first = is_in_halves ? pair : 2 * pair;
  const uint32_t beyond = first + (is_in_halves ? op.pairs : kWidth);
  const uint32_t second = beyond < op.size ? beyond : first;  // A head may end between the two.

  // Lanes choose between the two tensors. A reference would copy the arguments to scratch memory.
  const bool is_query = team < op.query.teams;
  const RopeHeads query = op.query, key = op.key, of = is_query ? query : key;
  const uint32_t first_head = is_query ? team : team - query.teams;
  const auto for_each_head = [&](auto visit) {
#pragma unroll
    for (uint32_t i = 0; i < kHeadsInThread<kIsHalves>; ++i) {
      if (const uint32_t head = first_head + i * of.teams; head < of.heads) visit(i, head);
    }
  };

  Loaded<Entry, kWidth> cosines, sines;
  const auto read = [&](const RopeTable& table, Loaded<Entry, kWidth>& entries) {
    const Entry* row = static_cast<const Entry*>(table.address) + batch * table.batch_stride +
                       token * table.token_stride;
    entries.read(row + (op.is_by_column ? first : pair), row + (op.is_by_column ? second : pair));
  };
  // Behind a branch, loads that came after the heads' would wait for those to arrive.
  if (!kIsHalves && rotates) read(op.cosines, cosines), read(op.sines, sines);

  Loaded<T, kWidth> heads[kHeadsInThread<kIsHalves>];
  const T* input =
      static_cast<const T*>(of.input) + batch * of.batch_stride + token * of.token_stride;
  const uint64_t column_stride = kWidth == 1 ? of.column_stride : 1;
  for_each_head([&](uint32_t i, uint32_t head) {
    const T* row = input + head * of.head_stride;
    heads[i].read(row + first * column_stride, row + second * column_stride);
  });
  if (kIsHalves) read(op.cosines, cosines), read(op.sines, sines);

  const bool sorts_tables = is_interleaved && op.is_by_column;
  const auto cos = cosines.pairs(sorts_tables), sin = sines.pairs(sorts_tables);
  for_each_head([&](uint32_t i, uint32_t head) {
    T* row = static_cast<T*>(of.output) + (uint64_t{token_of_grid} * of.heads + head) * op.size;
    const auto turned = rotated(heads[i].pairs(is_interleaved), cos, sin, op.is_transposed);
    const auto result = unpaired(turned, is_interleaved);
    store(row + first, rotates ? round_to<T>(result.x) : heads[i][0]);
    store(row + second, rotates ? round_to<T>(result.y) : heads[i][1]);
  });
}

#define OPKILN_ROPE_KERNEL(name, T, Entry, width, is_halves)        \
  OPKILN_GEOMETRY(name, heads_in_thread, kHeadsInThread<is_halves>) \
  OPKILN_GEOMETRY(name, columns_in_thread, 2 * (width))             \
  OPKILN_KERNEL(name, kThreads, Rope) { rope<T, Entry, width, is_halves>(arguments); }

#define OPKILN_ROPE_KERNELS(dtypes, T, Entry)                                         \
  OPKILN_ROPE_KERNEL(rope_halves_##dtypes, T, Entry, kWidestAccess / sizeof(T), true) \
  OPKILN_ROPE_KERNEL(rope_##dtypes, T, Entry, kWidestAccess / sizeof(T), false)       \
  OPKILN_ROPE_KERNEL(rope_strided_##dtypes, T, Entry, 1, false)

OPKILN_ROPE_KERNELS(float32, float, float)
OPKILN_ROPE_KERNELS(float16, Half, Half)
OPKILN_ROPE_KERNELS(bfloat16, BFloat16, BFloat16)
OPKILN_ROPE_KERNELS(float16_table_float32, Half, float)
OPKILN_ROPE_KERNELS(bfloat16_table_float32, BFloat16, float)

}  // namespace opkiln
