// Fused attention with biases, dropout and an optional block-sparse layout, forward and backward:
//
//   output = dropout(softmax(query * transpose(key) * scale + mask_bias + pair_bias)) * value
//
// This is FlashAttention-2's algorithm, which never stores the scores. A block takes a panel of 64
// queries of one head, and each of its four warps keeps 16 of them in MMA fragments. Keys and
// values stream through double-buffered shared memory (LDS), and an online softmax rescales the
// output whenever a row's maximum rises. Each row's maximum and 1 / sum are stored for the backward
// pass in place of logsumexp, because with a mask of -1e9, log(sum) would be lost to rounding.
//
// The backward pass is deterministic, and uses no atomics. The gradients of the queries, of the
// keys and values, and of the pair bias each sum along a different axis, so each has a pass in
// which one warp owns each sum. The price is that it computes the scores three times.
//
// Rows past the end are zeros, and add nothing to any sum. Keys past the end are masked.
#include "kernels/attention/add_up.h"
#include "kernels/attention/dropout.h"
#include "kernels/attention/walk.h"
#include "kernels/portable/reduce.h"

namespace opkiln::attention {

// The forward pass. kDepth is the head size in tiles.
template <typename T, uint32_t kDepth>
OPKILN_DEVICE void forward(const Attention& job) {
  using Stage = Keys<T, kDepth>;
  constexpr uint32_t kTiles = Stage::kWidth / tile::kSize;
  const Head<T> head = head_of<T>(job, block_index() / panels_of(job.queries));
  const Panel<T> panel(head, block_index() % panels_of(job.queries), job.keys);
  const auto query = load_operand<kDepth>(head.of(job.query, job.queries), panel.top);
  const Dropout<kDepth> dropout(head, panel.top);

  Strip<float, kDepth> output = {};
  OfRows peaks, totals = {};
  // The running maximum starts finite, so that a masked score gets the weight 0. From -inf, it
  // would get NaN.
  for (float& peak : peaks.elements) peak = -kLargest;

  walk<Stage>(head, panel, [&](const Stage& stage, Step step) {
    auto weights = stage.template scores<kTiles>(panel, query, step);
    const OfRows earlier = peaks;
    for_each<kTiles>(
        [&](uint32_t t, uint32_t r, uint32_t c) { peaks[r] = max(peaks[r], weights[t][r][c]); });
    peaks = reduce_rows(peaks, Max{});

    const OfRows fade =
        map([](float was, float is) { return quick_exp2(was - is); }, earlier, peaks);
    totals = map([](float total, float factor) { return total * factor; }, totals, fade);
    for_each<kDepth>([&](uint32_t d, uint32_t r, uint32_t c) { output[d][r][c] *= fade[r]; });
    for_each<kTiles>([&](uint32_t t, uint32_t r, uint32_t c) {
      totals[r] += weights[t][r][c] = quick_exp2(weights[t][r][c] - peaks[r]);
    });
    dropout.apply(weights, step.left, 1.0f);  // The scale can wait for the output.
    stage.value.add_to(output, weights, 0);
  });

  const OfRows normalizers = map([](float total) { return total == 0.0f ? 0.0f : 1.0f / total; },
                                 reduce_rows(totals, Sum{}));
  store_strip(head.of(job.output, job.queries), panel.top, 0, output,
              [&](uint32_t r) { return normalizers[r] * dropout.scale(); });
  if (!job.statistics) return;
  store_rows(head.peaks(), panel.top, peaks);
  store_rows(head.normalizers(), panel.top, normalizers);
}

// The backward passes take this many tiles of scores at a time, to leave registers for their sums.
template <uint32_t kDepth>
constexpr uint32_t kGroup = kDepth <= 4 ? 2 : 1;

// What the backward pass needs of a warp's 16 queries.
template <typename T, uint32_t kDepth>
struct QueryRows {
  Held<T, kDepth> query, output_grad;
  OfRows peaks, normalizers, deltas = {};
  Dropout<kDepth> dropout;

  OPKILN_DEVICE QueryRows(const Head<T>& head, uint32_t top)
      : query(load_operand<kDepth>(head.of(head.job.query, head.job.queries), top)),
        output_grad(load_operand<kDepth>(head.of(head.job.output_grad, head.job.queries), top)),
        peaks(load_rows(head.peaks(), top)),
        normalizers(load_rows(head.normalizers(), top)),
        dropout(head, top) {}

  // Returns the scores' gradient, yet to be multiplied by each row's normalizer (1 / sum).
  template <uint32_t kTiles>
  OPKILN_DEVICE Strip<float, kTiles> score_grads(const Panel<T>& panel, const Keys<T, kDepth>& keys,
                                                 Step step, uint32_t offset) const {
    const auto scores = keys.template scores<kTiles>(panel, query, step, offset);
    auto grads = keys.value.template dot<kTiles>(output_grad, offset);
    dropout.apply(grads, step.left + offset, dropout.scale());
    for_each<kTiles>([&](uint32_t t, uint32_t r, uint32_t c) {
      grads[t][r][c] = quick_exp2(scores[t][r][c] - peaks[r]) * (grads[t][r][c] - deltas[r]);
    });
    return grads;
  }
};

// Computes the queries' gradient. This pass also stores the deltas, sum(output * output_grad) for
// each query, which the other two backward passes read.
template <typename T, uint32_t kDepth>
OPKILN_DEVICE void query_grads(const Attention& job) {
  using Stage = Keys<T, kDepth>;
  const Head<T> head = head_of<T>(job, block_index() / panels_of(job.queries));
  const Panel<T> panel(head, block_index() % panels_of(job.queries), job.keys);
  QueryRows<T, kDepth> rows(head, panel.top);
  const auto output = load_strip<kDepth>(head.of(job.output, job.queries), panel.top);
  for_each<kDepth>([&](uint32_t d, uint32_t r, uint32_t c) {
    rows.deltas[r] = fma(widen(output[d][r][c]), widen(rows.output_grad[d][r][c]), rows.deltas[r]);
  });
  if constexpr (tile::kNeedsScaling<T>) rows.deltas[0] *= rows.output_grad.factor;
  rows.deltas = reduce_rows(rows.deltas, Sum{});
  store_rows(head.deltas(), panel.top, rows.deltas);

  Strip<float, kDepth> query_grad = {};
  walk<Stage>(head, panel, [&](const Stage& stage, Step step) {
#pragma unroll 1
    for (uint32_t offset = 0; offset < Stage::kWidth; offset += kGroup<kDepth> * tile::kSize) {
      const auto grads = rows.template score_grads<kGroup<kDepth>>(panel, stage, step, offset);
      stage.key.add_to(query_grad, grads, offset);
    }
  });
  store_strip(head.of(job.query_grad, job.queries), panel.top, 0, query_grad,
              [&](uint32_t r) { return rows.normalizers[r] * job.scale; });
}

// The blocks that share a panel of keys. Two accumulators of 128 columns would spill registers, so
// a head of that size takes two.
template <uint32_t kDepth>
constexpr uint32_t kKeyBlocks = kDepth <= 4 ? 1 : kDepth / 4;

// Computes the gradients of the keys, the values and the mask bias. A block takes a panel of keys,
// so the scores are transposed here, with a row for each key.
template <typename T, uint32_t kDepth>
OPKILN_DEVICE void key_grads(const Attention& job) {
  using Stage = Queries<T, kDepth>;
  constexpr uint32_t kTiles = kGroup<kDepth>;
  constexpr uint32_t kBlocks = kKeyBlocks<kDepth>, kSums = kDepth / kBlocks;
  const uint32_t block = block_index() / kBlocks;
  const uint32_t left = block_index() % kBlocks * kSums * tile::kSize;
  const Head<T> head = head_of<T>(job, block / panels_of(job.keys));
  const Panel<T> panel(head, block % panels_of(job.keys), job.queries);
  const auto key = load_operand<kDepth>(head.of(job.key, job.keys), panel.top);
  const auto value = load_operand<kDepth>(head.of(job.value, job.keys), panel.top);
  const Dropout<kDepth, Rows::kKeys> dropout(head, panel.top);
  // A key past the end needs no mask here, because its sums are its own and are never stored.
  const OfRows biases = job.mask_bias ? load_rows(head.mask_bias(), panel.top) : OfRows{};
  Strip<float, kTiles> mask_bias;
  for_each<kTiles>([&](uint32_t t, uint32_t r, uint32_t c) { mask_bias[t][r][c] = biases[r]; });

  Strip<float, kSums> key_grad = {}, value_grad = {};
  OfRows mask_grad = {};
  walk<Stage>(head, panel, [&](const Stage& stage, Step step) {
#pragma unroll 1
    for (uint32_t offset = 0; offset < Stage::kWidth; offset += kTiles * tile::kSize) {
      auto weights = panel.scores(key, stage.query, offset, step, mask_bias);
      auto grads = stage.output_grad.template dot<kTiles>(value, offset);
      const auto peaks = stage.peaks.template as_columns<kTiles>(offset);
      const auto normalizers = stage.normalizers.template as_columns<kTiles>(offset);
      const auto deltas = stage.deltas.template as_columns<kTiles>(offset);
      const auto differentiate = [&](auto drops) {
        for_each<kTiles>([&](uint32_t t, uint32_t r, uint32_t c) {
          float &weight = weights[t][r][c], &grad = grads[t][r][c];
          const bool is_dropped = drops(t, r, c);
          weight = quick_exp2(weight - peaks[t][r][c]) * normalizers[t][r][c];
          grad = weight * fma(is_dropped ? 0.0f : grad, dropout.scale(), -deltas[t][r][c]);
          mask_grad[r] += grad;
          if (is_dropped) weight = 0.0f;
        });
      };
      if (dropout.is_on()) {
        differentiate([&](auto... at) { return dropout.drops(step.left + offset, at...); });
      } else {
        differentiate([](auto...) { return false; });
      }
      stage.output_grad.add_to(value_grad, weights, offset, left);
      stage.query.add_to(key_grad, grads, offset, left);
    }
  });

  // On sm_120, a head of 16 spills if the gradients' addresses are worked out before the loop.
  const Head<T> same = kDepth == 1 ? head_of<T>(job, opaque(block) / panels_of(job.keys)) : head;
  store_strip(same.of(job.key_grad, job.keys), panel.top, left, key_grad,
              [&](uint32_t) { return job.scale; });
  store_strip(same.of(job.value_grad, job.keys), panel.top, left, value_grad,
              [&](uint32_t) { return dropout.scale(); });
  if (job.mask_grad && left == 0) {
    const uint64_t row = uint64_t{head.head} * job.batches * job.sequences + head.sequence_index();
    store_rows(job.mask_grad + row * job.keys, panel.top, reduce_rows(mask_grad, Sum{}), job.keys);
  }
}

// Computes the pair bias's gradient. A block stays at one step of one panel of the scores, and sums
// over a chunk of the sequences.
template <typename T, uint32_t kDepth>
OPKILN_DEVICE void pair_grads(const Attention& job) {
  using Stage = Keys<T, kDepth>;
  constexpr uint32_t kWidth = Stage::kWidth, kTiles = kWidth / tile::kSize;
  constexpr uint32_t kAtOnce = 2;  // More tiles at a time would spill on some chips.
  const uint32_t steps = panels_of(job.keys) * kMostSteps, panels = panels_of(job.queries);
  const uint32_t matrix = block_index() / steps / panels, chunk = matrix / job.heads / job.batches;
  const auto head_in = [&](uint32_t sequence) {
    return Head<T>{job, matrix / job.heads % job.batches, sequence, matrix % job.heads};
  };
  const Panel<T> panel(head_in(0), block_index() / steps % panels, job.keys);
  const uint32_t index = block_index() % steps;
  // There are blocks for the most steps that a panel can have. What a layout leaves out is zeroed.
  if (index >= panel.template count_steps<kWidth>()) return;
  const Step step = panel.template step<kWidth>(index);

  Strip<float, kTiles> sums = {};
  pipeline<Stage>(
      (job.sequences - chunk + job.chunks - 1) / job.chunks,
      [&](uint32_t i) { return chunk + i * job.chunks; },
      [&](Stage& stage, uint32_t sequence) { stage.fetch(head_in(sequence), step.left); },
      [&](const Stage& stage, uint32_t sequence) {
        // A small head just fits in 128 registers, unless these loads' offsets are hoisted.
        const uint32_t top = kDepth <= 2 ? opaque(panel.top) : panel.top;
        QueryRows<T, kDepth> rows(head_in(sequence), top);
        rows.deltas = load_rows(head_in(sequence).deltas(), top);
#pragma unroll
        for (uint32_t first = 0; first < kTiles; first += kAtOnce) {
          const auto grads =
              rows.template score_grads<kAtOnce>(panel, stage, step, first * tile::kSize);
          for_each<kAtOnce>([&](uint32_t t, uint32_t r, uint32_t c) {
            float& sum = sums[first + t][r][c];
            sum = fma(grads[t][r][c], rows.normalizers[r], sum);
          });
        }
      });

  const Matrix<float> grad = {job.pair_grad + uint64_t{matrix} * job.queries * job.keys, job.keys,
                              job.queries, job.keys};
  for_each<kTiles>([&](uint32_t t, uint32_t r, uint32_t c) {
    const uint32_t y = panel.top + tile::row(r), x = step.left + t * tile::kSize + tile::column(c);
    if (grad.has(y, x)) store(grad.at(y, x), Vector<float, 1>{sums[t][r][c]});
  });
}

#define OPKILN_PASS(pass, blocks, dtype, T, head_size)                               \
  OPKILN_GEOMETRY(attention_##pass##_##dtype##_##head_size, blocks_in_panel, blocks) \
  OPKILN_KERNEL(attention_##pass##_##dtype##_##head_size, kThreads, Attention) {     \
    pass<T, head_size / tile::kSize>(arguments);                                     \
  }
#define OPKILN_PASSES(dtype, T, head_size)                                         \
  OPKILN_PASS(forward, 1, dtype, T, head_size)                                     \
  OPKILN_PASS(query_grads, 1, dtype, T, head_size)                                 \
  OPKILN_PASS(key_grads, kKeyBlocks<head_size / tile::kSize>, dtype, T, head_size) \
  OPKILN_PASS(pair_grads, kMostSteps, dtype, T, head_size)
#define OPKILN_HEAD_SIZE(head_size)       \
  OPKILN_PASSES(float16, Half, head_size) \
  OPKILN_PASSES(bfloat16, BFloat16, head_size)

OPKILN_HEAD_SIZE(16)
OPKILN_HEAD_SIZE(32)
OPKILN_HEAD_SIZE(64)
OPKILN_HEAD_SIZE(128)

OPKILN_GEOMETRY(attention_arrange, panel, kPanel)
OPKILN_GEOMETRY(attention_arrange, smallest_head_with_dropout, kSmallestHeadWithDropout)
OPKILN_KERNEL(attention_arrange, kThreads, Arrange) { arrange(arguments); }

OPKILN_GEOMETRY(attention_add_up, totals_in_block, kTotalsInBlock)
OPKILN_KERNEL(attention_add_up, kAdders, AddUp) { add_up(arguments); }

}  // namespace opkiln::attention
