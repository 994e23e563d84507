// The steps of a model that must know where a ragged batch's tokens are in their sequences:
//
//   embed       output[token] = words[id] + positions[position + offset]
//   append      applies RoPE, and writes the keys and the values to a paged KV cache
//   list_pages  makes the block table that the kernels in kernels/attention read
//   last_rows   output[sequence] = input[its last token]
//
// All are row kernels (kernels/rows/row.h), which move too few bytes to need a resident form.
#include "kernels/portable/integers.h"
#include "kernels/ragged/arguments.h"
#include "kernels/ragged/sincos.h"
#include "kernels/rows/row.h"

namespace opkiln::ragged {

using Row = rows::Streamed;
using Floats = rows::Floats<Row::kWidth>;

struct Token {
  bool exists;  // If not, its row is padding.
  uint32_t sequence, position;
};

OPKILN_DEVICE Token token_of(const Row& row, const Batch& batch) {
  if (!row.exists()) return {};
  const uint32_t tokens = load(batch.counts),
                 sequence = load(batch.sequence_of_token + row.index());
  if (row.index() >= tokens || sequence >= batch.most_sequences) return {};
  const uint32_t* words = batch.sequences + sequence * kWordsInSequence;
  return {true, sequence, load(words + kCachedTokens) + row.index() - load(words + kFirstRow)};
}

// An id that is out of range, as every negative one is, leaves its row unwritten.
OPKILN_DEVICE void embed(const Row& row, const Embed& op) {
  const Token token = token_of(row, op.batch);
  if (!token.exists) return;
  const uint64_t id = op.ids_are_wide ? load(static_cast<const uint64_t*>(op.ids) + row.index())
                                      : load(static_cast<const uint32_t*>(op.ids) + row.index());
  if (id >= op.word_count) return;
  const int32_t wanted = token.position + op.position_offset;
  const uint32_t position = wanted < 0 ? 0 : smaller<uint32_t>(wanted, op.position_count - 1);
  row.for_each([&](Row::At at) {
    Floats sum = row.of(op.words, id)(at);
    if (op.positions.address) sum = Sum{}(sum, row.of(op.positions, position)(at));
    row.of(op.output).write(at, sum);
  });
}

OPKILN_DEVICE void last_rows(const Row& row, const LastRows& op) {
  if (!row.exists() || row.index() >= load(op.batch.counts + 1)) return;
  const uint32_t* words = op.batch.sequences + row.index() * kWordsInSequence;
  const uint32_t last = load(words + kFirstRow) + load(words + kNewTokens) - 1;
  if (last >= op.input_rows) return;
  row.for_each([&](Row::At at) { row.of(op.output).write(at, row.of(op.input, last)(at)); });
}

// Rotates `count` pairs from `first` on. As in transformers, an angle is rounded to fp32.
OPKILN_DEVICE void rotate(Floats& xs, Floats& ys, const Append& op, uint32_t first, uint32_t count,
                          uint32_t position) {
  const Floats frequencies = rows::load_anywhere(op.frequencies, Row::At{first, count, 0});
#pragma unroll
  for (uint32_t i = 0; i < Row::kWidth; ++i) {
    const Turn turn = turn_by(position * frequencies[i]);
    const float x = xs[i] * op.magnitude, y = ys[i] * op.magnitude;
    xs[i] = fma(x, turn.cosine, -y * turn.sine);
    ys[i] = fma(y, turn.cosine, x * turn.sine);
  }
}

// A head's first jobs each take a packet of both halves of its pairs, so that the queries can
// rotate in place. The other jobs copy one packet of the columns beyond those.
OPKILN_DEVICE void append(const Row& row, const Append& op) {
  const Token token = token_of(row, op.batch);
  if (!token.exists) return;
  const auto* list = reinterpret_cast<const uint32_t*>(load(op.batch.page_lists + token.sequence));
  const uint32_t page = load(list + token.position / op.page_size);
  if (page >= op.pages) return;
  const uint32_t key_row = 2 * (page * op.page_size + token.position % op.page_size);
  const uint32_t rotating_jobs = (op.pairs + Row::kWidth - 1) / Row::kWidth;

  row.for_each([&](Row::At at) {
    const uint32_t index = at.column / Row::kWidth, job = index % op.jobs_in_head;
    uint32_t head = index / op.jobs_in_head;
    const bool is_query = head < op.heads, is_value = head >= op.heads + op.key_heads;
    head -= is_query ? 0 : op.heads + is_value * op.key_heads;
    // A reference to one of the operands would copy the arguments to scratch memory.
    const rows::Operand query = op.query, key = op.key, value = op.value;
    const auto from = row.of({is_query   ? query.address
                              : is_value ? value.address
                                         : key.address,
                              is_query   ? query.row_stride
                              : is_value ? value.row_stride
                                         : key.row_stride,
                              op.cache.dtype});
    const auto to = is_query ? from : row.of(op.cache, key_row + is_value);
    const auto packet = [&](uint32_t first, uint32_t end) {
      return Row::At{head * op.size + first, smaller(end - first, Row::kWidth), 0};
    };

    if (job >= rotating_jobs) {
      const Row::At rest = packet(2 * op.pairs + (job - rotating_jobs) * Row::kWidth, op.size);
      if (!is_query) to.write(rest, from(rest));
      return;
    }
    const uint32_t pair = job * Row::kWidth;
    const Row::At low = packet(pair, op.pairs), high = packet(op.pairs + pair, 2 * op.pairs);
    Floats xs = from(low), ys = from(high);
    if (!is_value) rotate(xs, ys, op, pair, low.count, token.position);
    to.write(low, xs);
    to.write(high, ys);
  });
}

class RunGroup : public rows::RowGroup {
 public:
  OPKILN_DEVICE explicit RunGroup(const rows::Grid& grid) : RowGroup(grid, /*splits_rows=*/false) {}

  OPKILN_DEVICE void copy(uint32_t* destination, const uint32_t* source, uint32_t count) const {
    for (uint32_t i = lane_; i < count; i += grid_.lanes)
      store(destination + i, load<1>(source + i));
  }
};

// A row of the table is written only as far as its run has pages, which is all that attention
// reads.
OPKILN_DEVICE void list_pages(const RunGroup& group, const ListPages& op) {
  if (!group.exists()) return;
  const uint32_t run = group.index(), at = run * op.stride;
  const uint32_t first = load(op.first_rows + at), count = load(op.token_counts + at);
  const uint32_t length = load(op.first_positions + at) + count;
  const uint32_t* words = op.page_lists + run * op.page_lists_stride;
  const auto* list =
      reinterpret_cast<const uint32_t*>(load(words) | uint64_t{load(words + 1)} << 32);
  group.copy(op.table + uint64_t{run} * op.table_width, list,
             smaller(ceil_div(length, op.page_size), op.table_width));
  if (!group.is_leader()) return;
  store(op.lengths + run, length);
  store(op.offsets + run, first);
  if (run + 1 == op.grid.rows) store(op.offsets + run + 1, first + count);
}

// With one packet a thread, a batch of single tokens makes the fewest round trips to memory.
#define OPKILN_RAGGED_KERNEL(function, Arguments)                                               \
  OPKILN_ROW_KERNEL(ragged_##function##_streamed, 256, Row::kWidth, /*splits=*/true, Arguments, \
                    function, Row)

OPKILN_RAGGED_KERNEL(embed, Embed)
OPKILN_RAGGED_KERNEL(append, Append)
OPKILN_RAGGED_KERNEL(last_rows, LastRows)
OPKILN_ROW_KERNEL(ragged_list_pages_streamed, 256, 1, /*splits=*/false, ListPages, list_pages,
                  RunGroup)

}  // namespace opkiln::ragged
