// Cross-entropy over each row of logits, with a soft cap and z-loss. With x the capped logits, lse
// their log-sum-exp, and each class's share as in target.h:
//
//   loss = sum(share * (lse - x)) + z_loss * lse^2
//   dx = softmax(x) * (sum(share) + 2 * z_loss * lse) - share
//
//   cross_entropy           reads the row once, with an online softmax.
//   cross_entropy_backward  is elementwise, given two numbers that the forward pass saved.
//   cross_entropy_in_place  does both, and leaves the gradient where the logits were.
//   rescale                 multiplies a finished gradient by its upstream one, and rounds it.
#include "kernels/cross_entropy/long_row.h"
#include "kernels/cross_entropy/target.h"
#include "kernels/portable/shared_memory.h"
#include "kernels/rows/row.h"

namespace opkiln {

using rows::Floats;

// Returns cap * tanh(x / cap). Near zero, the exponential's form would cancel, so a series takes
// over there.
template <uint32_t kWidth>
OPKILN_DEVICE Floats<kWidth> capped(const Floats<kWidth>& logits, float cap, float inverse_cap) {
  if (cap == 0.0f) return logits;
  const auto tanh = [](float y) {
    const float square = y * y, odds = quick_exp2(-2.0f * kLog2E * abs(y));
    const float far = (1.0f - odds) * quick_reciprocal(1.0f + odds);
    const float tail =
        fma(fma(fma(62.0f / 2835, square, -17.0f / 315), square, 2.0f / 15), square, -1.0f / 3);
    return abs(y) < 0.25f ? fma(y * square, tail, y) : y < 0.0f ? -far : far;
  };
  return map([&](float x) { return cap * tanh(x * inverse_cap); }, logits);
}

// For a small x, where this is all of a confident row's loss, the hardware's logarithm has no
// relative accuracy, and atanh's series is used.
OPKILN_DEVICE float log1p(float x) {
  if (!(x < 0.5f)) return quick_log2(1.0f + x) / kLog2E;
  const float s = x / (2.0f + x), square = s * s;
  const float tail = fma(fma(fma(1.0f / 9, square, 1.0f / 7), square, 1.0f / 5), square, 1.0f / 3);
  return 2.0f * fma(s * square, tail, s);
}

// An online softmax. Every term is measured from the peak, so none cancels in a row far from zero.
// The target's term is added last, as in a confident row it is 1, and would swallow the others.
struct RunningSums {
  float peak = -kLargest;
  float exponentials = 0.0f;  // sum(exp(x - peak)), but for the target's own column
  float shares = 0.0f;        // sum(share)
  float shortfall = 0.0f;     // sum(share * (peak - x))

  OPKILN_DEVICE void raise_peak(float to) {
    exponentials *= quick_exp2((peak - to) * kLog2E);
    if (shares != 0.0f) shortfall = fma(shares, to - peak, shortfall);
    peak = to;
  }

  OPKILN_DEVICE void add_share(float share, float x) {
    shares += share;
    shortfall = fma(share, peak - x, shortfall);
  }
};

// The softmax's part of a row's gradient is exp(x - peak) * factor.
struct Scaling {
  float peak, factor;
};

OPKILN_DEVICE float upstream_of(const Upstream& upstream, const rows::AnySpan& grad) {
  float scale = upstream.factor;
  if (upstream.grad.address != nullptr) scale *= grad(rows::Packet<1>{0, 1, 0})[0];
  if (upstream.divisor == nullptr) return scale;
  // When every row is ignored, the mean is NaN but its gradients are zero, as in torch.
  const float divisor = load(upstream.divisor);
  return divisor != 0.0f ? scale / divisor : 0.0f;
}

// Tells `visit` whether the target is spread, as a constant. The shares of such a target take the
// registers that would otherwise hold more loads.
template <typename Row, typename Supply, typename Visit>
OPKILN_DEVICE void walk(const Row& row, const Target& target, const rows::Operand& from,
                        const rows::Operand& to, Supply supply, Visit visit) {
  const auto plain = [&](uint32_t column, const auto& values) { visit(column, values, false); };
  const auto spread = [&](uint32_t column, const auto& values) { visit(column, values, true); };
  if (target.is_spread()) return row.template walk<2>(from, to, supply, spread);
  row.template walk<4>(from, to, supply, plain);
}

// Writes the row's loss. Every thread of the block must call it.
template <typename Row, typename Supply = FromMemory>
OPKILN_DEVICE Scaling score(Row& row, const CrossEntropy& op, const Target& target,
                            Supply supply = {}) {
  const auto* logits = row.of(op.logits);
  const float cap = op.objective.softcap, inverse_cap = 1.0f / cap;
  Floats<1> of_target{};
  if (row.is_leader() && target.column() != Target::kNoColumn) {
    of_target = widen(load<1>(logits + target.column()));
  }

  RunningSums sums;
  const auto add = [&]<uint32_t kWidth>(uint32_t column, const Floats<kWidth>& values,
                                        bool is_spread) {
    const Floats<kWidth> x = capped(values, cap, inverse_cap);
    float peak = sums.peak;
#pragma unroll
    for (const float each : x.elements) peak = max(peak, each);
    sums.raise_peak(peak);
    auto terms = map([&](float x) { return quick_exp2((x - peak) * kLog2E); }, x);
    target.at_own_column(column, terms, [](float) { return 0.0f; });
#pragma unroll
    for (const float term : terms.elements) sums.exponentials += term;
    if (!is_spread) return;
    const Floats<kWidth> shares = target.spread_shares<kWidth>(column);
#pragma unroll
    for (uint32_t i = 0; i < kWidth; ++i) sums.add_share(shares[i], x[i]);
  };
  if (!target.is_ignored()) walk(row, target, op.logits, op.logits, supply, add);

  sums.raise_peak(row.largest(sums.peak));
  float own = 0.0f;
  if (row.is_leader() && op.objective.targets != nullptr) {
    const float x = capped(of_target, cap, inverse_cap)[0];
    sums.add_share(target.own_share(), x);
    own = quick_exp2((x - sums.peak) * kLog2E);
  }
  const Floats<4> totals = row.sum(Floats<4>{own, sums.exponentials, sums.shares, sums.shortfall});
  const float exponentials = totals[0] + totals[1], shares = totals[2], shortfall = totals[3];

  const float log_sum = log1p(totals[0] - 1.0f + totals[1]), lse = sums.peak + log_sum;
  const float z_slope = op.objective.z_loss * lse;
  if (row.is_leader()) {
    const float loss = fma(z_slope, lse, fma(shares, log_sum, shortfall));
    store(op.losses + row.index(), target.is_ignored() ? 0.0f : loss);
    store(op.counts + row.index(), target.count());
  }
  return {sums.peak, target.is_ignored() ? 0.0f : fma(2.0f, z_slope, shares) / exponentials};
}

template <typename Row, typename Supply = FromMemory>
OPKILN_DEVICE void differentiate(const Row& row, const CrossEntropy& op, const Target& target,
                                 Scaling scaling, Supply supply = {}) {
  if (!row.exists()) return;
  const float cap = op.objective.softcap, inverse_cap = 1.0f / cap;
  const float upstream = upstream_of(op.upstream, row.in_any_dtype(op.upstream.grad));
  using T = typename Row::Element;
  T* const grad = row.of(op.logits_grad);

  // An ignored row's walk uses none of its values, so the compiler drops the loads.
  const auto clear = [&]<uint32_t kWidth>(uint32_t column, const Floats<kWidth>&) {
    store(grad + column, Vector<T, kWidth>{});
  };
  if (target.is_ignored())
    return row.template walk<1>(op.logits_grad, op.logits_grad, FromMemory{}, clear);

  const auto write = [&]<uint32_t kWidth>(uint32_t column, const Floats<kWidth>& values,
                                          bool is_spread) {
    const Floats<kWidth> x = capped(values, cap, inverse_cap);
    auto dx =
        map([&](float x) { return quick_exp2((x - scaling.peak) * kLog2E) * scaling.factor; }, x);
    if (is_spread) {
      dx = map([](float a, float b) { return a - b; }, dx, target.spread_shares<kWidth>(column));
    }
    target.at_own_column(column, dx, [&](float dx) { return dx - target.own_share(); });
    if (cap != 0.0f) {
      const auto through_cap = [&](float dx, float x) {
        return dx * ((cap - x) * inverse_cap) * ((cap + x) * inverse_cap);
      };
      dx = map(through_cap, dx, x);
    }
    store(grad + column, round_to<T>(map([&](float dx) { return dx * upstream; }, dx)));
  };
  walk(row, target, op.logits, op.logits_grad, supply, write);
}

template <typename Row>
OPKILN_DEVICE void forward(Row& row, const CrossEntropy& op) {
  const Scaling scaling = score(row, op, Target(row, op.objective, op.grid.width));
  if (op.statistics != nullptr && row.is_leader()) {
    store(op.statistics + uint64_t{2} * row.index(), bit_cast<Floats<2>>(scaling));
  }
}

template <typename Row>
OPKILN_DEVICE void backward(Row& row, const CrossEntropy& op) {
  if (!row.exists()) return;
  const auto scaling = bit_cast<Scaling>(load<2>(op.statistics + uint64_t{2} * row.index()));
  differentiate(row, op, Target(row, op.objective, op.grid.width), scaling);
}

// All the GPU's rows of a large vocabulary do not fit in its L2 cache, so the second walk takes the
// start of its row from shared memory. On an H100 that is 192 KiB, and the cache keeps the rest.
// The block is as large as leaves each thread about 80 registers, or 128 in warps of 64.
constexpr uint32_t kThreadsInPlace = kWaveSize == 64 ? 512 : 768;
using RowStash = Stash<kThreadsInPlace, OPKILN_HAS_LARGE_SHARED_MEMORY ? 16 : 4>;

template <typename T>
OPKILN_DEVICE void in_place(const CrossEntropy& op) {
  LongRow<T, false> row(op.grid);
  RowStash& stash = dynamic_shared<RowStash>();
  const Target target(row, op.objective, op.grid.width);
  const Scaling scaling = score(row, op, target, RowStash::Filling{{}, stash});
  differentiate(row, op, target, scaling, RowStash::Draining{{}, stash});
}

template <typename Row>
OPKILN_DEVICE void rescale(Row& row, const Rescale& op) {
  const float upstream = upstream_of(op.upstream, row.of(op.upstream.grad, 0));
  row.for_each([&](typename Row::At at) {
    const auto scaled = map([&](float x) { return x * upstream; }, row.of(op.input)(at));
    row.of(op.output).write(at, scaled);
  });
}

// A thread's columns decide how many threads share a short row, and where a long one is split.
// In blocks of 128 threads, ptxas would spill from float32's backward pass to fit a ninth block.
#define OPKILN_CROSS_ENTROPY_KERNELS(dtype, T)                                                 \
  OPKILN_ROW_KERNEL(cross_entropy_##dtype, 256, 64, /*splits=*/false, CrossEntropy, forward,   \
                    LongRow<T, false>)                                                         \
  OPKILN_ROW_KERNEL(cross_entropy_backward_##dtype, 64 * sizeof(T), 256 / sizeof(T),           \
                    /*splits=*/true, CrossEntropy, backward, LongRow<T, true>)                 \
  OPKILN_GEOMETRY(cross_entropy_in_place_##dtype, columns_in_thread, 1)                        \
  OPKILN_GEOMETRY(cross_entropy_in_place_##dtype, splits_rows, false)                          \
  OPKILN_TUNED_KERNEL(cross_entropy_in_place_##dtype, kThreadsInPlace,                         \
                      /*occupancy=*/kThreadsInPlace / kWaveSize / 4, RowStash, CrossEntropy) { \
    in_place<T>(arguments);                                                                    \
  }

OPKILN_CROSS_ENTROPY_KERNELS(float32, float)
OPKILN_CROSS_ENTROPY_KERNELS(float16, Half)
OPKILN_CROSS_ENTROPY_KERNELS(bfloat16, BFloat16)
OPKILN_ROW_KERNEL(rescale_streamed, 256, 2 * rows::Streamed::kWidth, /*splits=*/true, Rescale,
                  rescale, rows::Streamed)

}  // namespace opkiln
