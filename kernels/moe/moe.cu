// Takes tokens to their experts in a mixture-of-experts (MoE) layer, and brings the results back.
//
//   moe_choose   scores, assignments = top_k(softmax(logits))
//   moe_rank     offsets = each choice's place among those of its expert, and counts
//   moe_place    ends = cumsum(counts), and slots = the expert's start + offsets
//   moe_scatter  by_expert[slots[t][i]] = tokens[t]
//   moe_gather   tokens[t] = the sum over i of scores[t][i] * by_expert[slots[t][i]]
//
// Together, the middle three are a stable counting sort. Offsets are usually drawn from an atomic
// counter, which orders an expert's tokens differently in each run. Here they are prefix sums.
#include "kernels/moe/arguments.h"
#include "kernels/moe/scan.h"
#include "kernels/moe/top_k.h"
#include "kernels/rows/row.h"

namespace opkiln::moe {

constexpr uint32_t kChooseThreads = 256, kTokensInBlock = kChooseThreads / kWaveSize;

OPKILN_GEOMETRY(moe_choose, tokens_in_block, kTokensInBlock)
OPKILN_KERNEL(moe_choose, kChooseThreads, MoeChoose) {
  const auto& [routing, all_logits, token_count, scores, tokens, top_k] = arguments;
  const uint32_t token = block_index() * kTokensInBlock + wave_index(), first = token * top_k;
  if (token >= tokens) return;
  if (static_cast<int32_t>(token) >= load(token_count)) {
    for (uint32_t i = lane_index(); i < top_k; i += kWaveSize) {
      store(scores + first + i, 0.0f);
      store(routing.assignments + first + i, kUnassigned);
      store(routing.offsets + first + i, kUnassigned);
    }
    return;
  }

  const Logits logits(all_logits, token, routing.experts);
  Candidate choice = logits.best_below(kAboveAll);
  const float peak = choice.logit(), total = logits.sum_of_weights(peak);
  for (uint32_t i = 0; i < top_k; ++i) {
    if (i > 0) choice = logits.best_below(choice.key);
    if (lane_index() == 0) {
      store(scores + first + i, Logits::weight(choice.logit(), peak) / total);
      store(routing.assignments + first + i, choice.expert());
    }
  }
}

// A block takes one expert, and looks through every choice. Each takes 4 bytes from the cache,
// which is little beside the row that the scatter will move for it.
constexpr uint32_t kRankThreads = 512, kChoicesInThread = 8;

OPKILN_KERNEL(moe_rank, kRankThreads, Routing) {
  const auto& [counts, assignments, offsets, choices, experts] = arguments;
  const uint32_t expert = block_index();
  uint32_t count = load(counts + expert);
  for (uint32_t start = 0; start < choices; start += kRankThreads * kChoicesInThread) {
    const uint32_t first = start + thread_index() * kChoicesInThread;
    uint32_t matches = 0;  // A bit for each of the thread's choices.
    if (first < choices) {
      const uint32_t present =
          choices - first < kChoicesInThread ? choices - first : kChoicesInThread;
      const auto chosen =
          rows::load_anywhere(assignments, rows::Packet<kChoicesInThread>{first, present, 0});
#pragma unroll
      for (uint32_t i = 0; i < kChoicesInThread; ++i) {
        matches |= uint32_t{i < present && chosen[i] == expert} << i;
      }
    }
    const Scan scan = block_scan<kRankThreads>(vendor::count_ones(matches));
    uint32_t offset = count + scan.before;
#pragma unroll
    for (uint32_t i = 0; i < kChoicesInThread; ++i) {
      if (matches >> i & 1) store(offsets + first + i, offset++);
    }
    count += scan.total;
  }
  if (thread_index() == 0) store(counts + expert, count);
}

// A thread takes one choice. Each block sums the counts for itself, which saves a launch. A choice
// that is not within its expert's count, or within the sorted matrix, gets no slot.
constexpr uint32_t kPlaceThreads = 256;

OPKILN_KERNEL(moe_place, kPlaceThreads, MoePlace) {
  const auto& [counts, assignments, offsets, choices, experts] = arguments.routing;
  const uint32_t choice = block_index() * kPlaceThreads + thread_index();
  const uint32_t chosen = choice < choices ? load(assignments + choice) : kUnassigned;
  const uint32_t offset = choice < choices ? load(offsets + choice) : kUnassigned;
  struct Experts {
    uint32_t starts[kPlaceThreads], counts[kPlaceThreads];
  }& chunk = shared<Experts>();

  uint32_t slot = kUnassigned, taken = 0;
  for (uint32_t first = 0; first < experts; first += kPlaceThreads) {
    const uint32_t expert = first + thread_index();
    const uint32_t count = expert < experts ? load(counts + expert) : 0;
    const Scan scan = block_scan<kPlaceThreads>(count);  // Its barriers protect the last chunk.
    const uint32_t start = taken + scan.before;
    taken += scan.total;
    if (block_index() == 0 && expert < experts) {
      store(arguments.ends + expert, uint64_t{start + count});
    }
    chunk.starts[thread_index()] = start;
    chunk.counts[thread_index()] = count;
    block_barrier();
    const uint32_t at = chosen - first;
    if (at < kPlaceThreads && offset < chunk.counts[at]) slot = chunk.starts[at] + offset;
  }
  if (choice < choices) store(arguments.slots + choice, slot < choices ? slot : kUnassigned);
}

// The last two are elementwise row kernels (kernels/rows/row.h), whose rows are the tokens. This
// returns the span of one row of the sorted matrix, whichever token the group has.
template <typename Row>
OPKILN_DEVICE auto in_slot(const Row& row, const rows::Operand& by_expert, uint32_t slot) {
  return row.of(rows::Operand{address_of(by_expert, slot), 0, by_expert.dtype});
}

template <typename Row>
OPKILN_DEVICE void scatter(Row& row, const MoeScatter& op) {
  if (!row.exists()) return;
  const auto token = row.keep(row.of(op.tokens));
  for (uint32_t i = 0; i < op.top_k; ++i) {
    const uint32_t slot = load(op.slots + row.index() * op.top_k + i);
    if (slot == kUnassigned) continue;
    row.for_each(
        [&](typename Row::At at) { in_slot(row, op.by_expert, slot).write(at, token(at)); });
  }
}

// A slot that is out of range adds nothing, and a token that has no other is not written.
template <typename Row>
OPKILN_DEVICE void gather(Row& row, const MoeGather& op) {
  if (block_index() == 0) {
    const uint32_t threads = op.grid.lanes * op.grid.groups_in_block;
    for (uint32_t i = thread_index(); i < op.experts; i += threads) store(op.counts + i, 0u);
  }
  if (!row.exists()) return;
  const uint32_t* const slots = op.slots + row.index() * op.top_k;
  const float* const scores = op.scores + row.index() * op.top_k;
  const uint32_t slot_count = op.grid.rows * op.top_k;

  bool is_routed = false;
  float total = 0.0f;
#pragma unroll 4
  for (uint32_t i = 0; i < op.top_k; ++i) {
    is_routed |= load(slots + i) < slot_count;
    total += load(scores + i);
  }
  if (!is_routed) return;
  const float scale = op.normalizes ? 1.0f / total : 1.0f;

  row.for_each([&](typename Row::At at) {
    rows::Floats<Row::kWidth> sums = {};
    // A load behind a branch is waited for before the next is issued, so this loop has none.
    constexpr uint32_t kInFlight = Row::kIsAligned ? 4 : 1;
#pragma unroll kInFlight
    for (uint32_t i = 0; i < op.top_k; ++i) {
      const uint32_t slot = load(slots + i);
      const bool is_present = slot < slot_count;
      const float weight = load(scores + i) * scale;
      sums = map([&](float sum, float x) { return is_present ? fma(weight, x, sum) : sum; }, sums,
                 in_slot(row, op.by_expert, is_present ? slot : 0)(at));
    }
    row.of(op.tokens).write(at, sums);
  });
}

OPKILN_16_BIT_ROW_KERNELS(moe_scatter, rows::Mapping<1>, MoeScatter, scatter)
OPKILN_16_BIT_ROW_KERNELS(moe_gather, rows::Mapping<1>, MoeGather, gather)

}  // namespace opkiln::moe
