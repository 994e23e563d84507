// LayerNorm and RMSNorm, forward and backward, with an optional fused residual add.
//
//   y = (x - mean) / sqrt(variance + eps) * (weight + offset) + bias
//
// RMSNorm takes the mean as zero, so its variance is mean(x^2). These are row kernels
// (kernels/rows/row.h): one row group reduces one row, in fp32. The group is part of a warp for a
// short row, and a whole block for a long one. The backward pass is persistent: each group loops
// over many rows, and writes partial weight gradients in place of atomics, so it is deterministic.
#include "kernels/norm/arguments.h"
#include "kernels/rows/row.h"

namespace opkiln {

using rows::Floats;

struct Moments {
  float mean, variance;
};

// Returns a row's mean and variance by the two-pass algorithm. In one pass, as E[x^2] - mean^2, the
// variance would cancel in a row that is far from zero.
template <typename Row, typename Source>
OPKILN_DEVICE Moments moments_of(Row& row, const Norm& norm, const Source& x) {
  float mean = 0.0f, squares = 0.0f, excess = 0.0f;
  if (norm.is_centered) {
    for_each_element(row, [&](float value) { mean += value; }, x);
    mean = row.sum(mean) / static_cast<float>(norm.grid.width);
  }
  const auto deviate = [&](float value) {
    squares = fma(value - mean, value - mean, squares);
    excess += value - mean;
  };
  for_each_element(row, deviate, x);

  // fp32 sums of 16-bit values have digits to spare. With fp32 input, the mean's rounding error
  // would be all that is left of a constant row, so that error is measured and taken out (the
  // corrected two-pass algorithm).
  constexpr bool kIsWide = kIsSame<decltype(x(typename Row::At{})), Floats<Row::kWidth>>;
  if (!kIsWide || !norm.is_centered) return {mean, row.sum(squares) * norm.inverse_width};
  const Floats<2> sums = row.sum(Floats<2>{squares, excess});
  const float drift = sums.elements[1] * norm.inverse_width;
  return {mean + drift, abs(fma(-drift, drift, sums.elements[0] * norm.inverse_width))};
}

// Returns a source of the weights of this row's head, or of ones if there are none.
template <typename Row, typename Arguments>
OPKILN_DEVICE auto weights_of(const Row& row, const Arguments& norm) {
  const uint32_t heads = norm.weights.heads;
  const uint32_t skipped = heads > 1 ? row.index() % heads * norm.grid.width : 0;
  return [&norm, skipped, stored = weights_or(1.0f, row, norm.weight)](typename Row::At at) {
    at.column += skipped;
    return map([&](float weight) { return weight + norm.weights.offset; }, stored(at));
  };
}

template <typename Row, typename Source>
OPKILN_DEVICE void normalize(Row& row, const Norm& norm, const Source& x) {
  const Moments moments = moments_of(row, norm, x);
  const float mean = moments.mean, scale = 1.0f / sqrt(moments.variance + norm.eps);
  if (norm.statistics != nullptr && row.is_leader()) {
    store(norm.statistics + uint64_t{2} * row.index(), Floats<2>{mean, scale});
  }

  const auto weights = weights_of(row, norm);
  row.for_each([&](typename Row::At at) {
    const auto values = x(at);
    auto y = map([&](float value) { return (value - mean) * scale; }, values);
    if (norm.weight.address != nullptr) {
      y = map([](float a, float b) { return a * b; }, y, weights(at));
    }
    if (norm.sum.address != nullptr) row.of(norm.sum).write(at, values);
    row.of(norm.output).write(at, with_bias(row, norm.bias, at, y));
  });
}

template <typename Row>
OPKILN_DEVICE void norm_of_input(Row& row, const Norm& norm) {
  normalize(row, norm, row.keep(row.of(norm.input)));
}

// Normalizes input + residual. The sum is first rounded to the input's dtype, because the backward
// pass will read the rounded sum.
template <typename Row>
OPKILN_DEVICE void norm_of_sum(Row& row, const Norm& norm) {
  const auto input = row.keep(row.of(norm.input)), residual = row.keep(row.of(norm.residual));
  normalize(row, norm, row.keep([&](typename Row::At at) {
    return row.of(norm.input).rounded(Sum{}(widen(input(at)), widen(residual(at))));
  }));
}

// Vega, the only GPU with 64 lanes and no matrix cores, gives each of 512 threads 128 registers.
constexpr bool kHasFewRegisters = kWaveSize == 64 && !OPKILN_HAS_MFMA;

// Returns a source of an operand's row. Unless kKeeps, each pass reads it from memory or the cache.
template <bool kKeeps, typename Row>
OPKILN_DEVICE auto source_of(const Row& row, const rows::Operand& operand) {
  if constexpr (kKeeps) {
    return row.keep(row.of(operand));
  } else {
    return row.of(operand);
  }
}

// With n the normalized input and g the output's gradient times the weight, the input's gradient is
// scale * (g - mean(g) - n * mean(g * n)). Each row group takes many rows, and adds up its share of
// the weight's and the bias's gradients on the way, so the input and the gradient are read from
// memory only once.
template <bool kIsCentered, typename Row>
OPKILN_DEVICE void norm_backward(Row& row, const NormBackward& norm) {
  using At = typename Row::At;
  // LayerNorm's totals for 32 columns take half of Vega's registers, and the row would spill.
  constexpr bool kKeeps = !(kHasFewRegisters && kIsCentered && Row::kIsAligned && Row::kWidth == 8);
  const auto weights = weights_of(row, norm);
  typename Row::ColumnTotals weight_totals(row, norm.weight_totals);
  typename Row::ColumnTotals bias_totals(row, norm.bias_totals);
  // Without opaque(), clang puts off these sums until the last packet, and holds all their terms.
  const auto add = [](float sum, float dy) { return opaque(sum + dy); };
  const auto add_product = [](float sum, float dy, float n) { return opaque(fma(dy, n, sum)); };

  do {
    const auto x = source_of<kKeeps>(row, norm.input);
    const auto grad = source_of<kKeeps>(row, norm.output_grad);
    // RMSNorm has the registers to fetch the sum's gradient now, and not wait for it at the end.
    constexpr bool kPrefetches = Row::kIsAligned && !kIsCentered && !kHasFewRegisters;
    const bool has_sum = norm.sum_grad.address != nullptr;
    const auto sum_grad = [&] {
      if constexpr (kPrefetches) {
        return has_sum ? row.keep(row.of(norm.sum_grad)) : decltype(grad){};
      } else {
        return row.of(norm.sum_grad);
      }
    }();
    Floats<2> statistics{};
    if (row.exists()) statistics = load<2>(norm.statistics + uint64_t{2} * row.index());
    const float mean = kIsCentered ? statistics.elements[0] : 0.0f, scale = statistics.elements[1];
    const auto normalized = [&](const auto& values) {
      return map([&](float value) { return (value - mean) * scale; }, values);
    };
    // Calls `visit` with each packet, its weights, its normalized input and its output's gradient.
    const auto for_each_packet = [&](auto visit) {
      row.for_each([&](At at) {
        if constexpr (kKeeps) {
          const auto w = weights(at), n = normalized(x(at));
          visit(at, w, n, widen(grad(at)));
        } else {
          // The weights are waited for at once, so these loads go first and share their trip.
          const auto values = x(at), dy = grad(at);
          const auto w = weights(at);
          visit(at, w, normalized(values), widen(dy));
        }
      });
    };

    float dot = 0.0f, total = 0.0f;
    for_each_packet([&](At at, const auto& w, const auto& n, const auto& dy) {
      weight_totals.update(at, add_product, dy, n);
      if constexpr (kIsCentered) bias_totals.update(at, add, dy);
      const auto gather = [&](float dy, float w, float n) {
        dot = fma(dy * w, n, dot);
        total += dy * w;
      };
      for_each_column(at, gather, dy, w, n);
    });
    if constexpr (kIsCentered) {
      const Floats<2> sums = row.sum(Floats<2>{dot, total});
      dot = sums.elements[0] * norm.inverse_width;
      total = sums.elements[1] * norm.inverse_width;
    } else {
      dot = row.sum(dot) * norm.inverse_width;
      total = 0.0f;
    }

    for_each_packet([&](At at, const auto& w, const auto& n, const auto& dy) {
      const auto through_norm = [&](float dy, float w, float n) {
        return fma(-n, dot, dy * w - total) * scale;
      };
      auto dx = map(through_norm, dy, w, n);
      if (has_sum) dx = Sum{}(dx, widen(sum_grad(at)));
      row.of(norm.input_grad).write(at, dx);
    });
  } while (row.next_row());

  weight_totals.finish();
  if constexpr (kIsCentered) bias_totals.finish();
}

using OneOperand = rows::Reducing<1024, 4>;
using TwoOperands = rows::Reducing<512, 4>;

OPKILN_ROW_KERNELS(norm, OneOperand, Norm, norm_of_input)
OPKILN_ROW_KERNELS(norm_of_sum, TwoOperands, Norm, norm_of_sum)
OPKILN_ROW_KERNELS(rms_norm_backward, TwoOperands, NormBackward, norm_backward<false>)
OPKILN_ROW_KERNELS(layer_norm_backward, TwoOperands, NormBackward, norm_backward<true>)

}  // namespace opkiln
