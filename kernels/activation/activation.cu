// Fused elementwise kernels: bias + activation, gated linear units (SwiGLU, GEGLU, ReGLU), and a
// residual sum with biases. With f one of the functions in functions.h:
//
//   activate           output = f(input + bias)
//   gate               output = f(input) * up
//   gate_pairs         output[j] = f(x[2 j]) * x[2 j + 1], where x = input + bias
//   activate_backward  the gradients of `activate` and `gate`. Its `_down` form sums the bias's
//   too. lean_gate          `gate`, and its gradients from its output in place of `up` biased_sum
//   output = (input + bias) + (other + other_bias)
//
// These are row kernels (kernels/rows/row.h) with no reduction. A row group takes one segment of a
// row, and each of its threads takes a few vectors of neighbouring columns.
#include "kernels/activation/functions.h"
#include "kernels/rows/row.h"

namespace opkiln {

using rows::Floats;

template <uint32_t kWidth>
OPKILN_DEVICE Floats<kWidth> activated(uint32_t chosen, Floats<kWidth> x) {
  with_function(chosen, [&](auto function) {
    x = map([&](float value) { return function(value).value; }, x);
  });
  return x;
}

template <uint32_t kWidth, typename A, typename B>
OPKILN_DEVICE Floats<kWidth> product(const Vector<A, kWidth>& a, const Vector<B, kWidth>& b) {
  return map([](float a, float b) { return a * b; }, a, b);
}

template <typename Row>
OPKILN_DEVICE void activate(Row& row, const Activation& op) {
  const auto x = row.keep(row.of(op.input));
  row.for_each([&](typename Row::At at) {
    row.of(op.output).write(at, activated(op.function, with_bias(row, op.bias, at, x(at))));
  });
}

template <typename Row>
OPKILN_DEVICE void gate(Row& row, const Activation& op) {
  const auto x = row.keep(row.of(op.input)), up = row.keep(row.of(op.up));
  row.for_each([&](typename Row::At at) {
    row.of(op.output).write(at, product(activated(op.function, widen(x(at))), up(at)));
  });
}

// Each even column of input + bias gates the odd column after it. The grid is as wide as the input,
// and the output is half as wide.
template <typename Row>
OPKILN_DEVICE void gate_pairs(Row& row, const Activation& op) {
  const auto x = row.keep(row.of(op.input));
  row.for_each([&](typename Row::At at) {
    const auto pairs = with_bias(row, op.bias, at, x(at));
    Floats<Row::kWidth / 2> gates, ups;
#pragma unroll
    for (uint32_t i = 0; i < Row::kWidth / 2; ++i) {
      gates.elements[i] = pairs.elements[2 * i];
      ups.elements[i] = pairs.elements[2 * i + 1];
    }
    row.of(op.output).write(at.halved(), product(activated(op.function, gates), ups));
  });
}

// Returns the gradient of `values`, and replaces those with their activations.
template <uint32_t kWidth>
OPKILN_DEVICE Floats<kWidth> differentiate(uint32_t code, Floats<kWidth>& values,
                                           const Floats<kWidth>& grads) {
  Floats<kWidth> slopes;
  with_function(code, [&](auto function) {
#pragma unroll
    for (uint32_t i = 0; i < kWidth; ++i) {
      const Activated result = function(values.elements[i]);
      values.elements[i] = result.value;
      slopes.elements[i] = result.slope;
    }
  });
  // Where ReLU's slope is zero the gradient is zero, even if the incoming one is infinite.
  const auto chain = [&](float grad, float slope) {
    return code == kRelu && slope == 0.0f ? 0.0f : grad * slope;
  };
  return map(chain, grads, slopes);
}

template <typename Row>
OPKILN_DEVICE void activate_backward(Row& row, const ActivationBackward& op) {
  const bool is_gated = op.up.address != nullptr;
  const auto x = row.keep(row.of(op.input)), grad = row.keep(row.of(op.output_grad));
  row.for_each([&](typename Row::At at) {
    const auto dy = widen(grad(at));
    const auto through_gate = is_gated ? product(dy, row.of(op.up)(at)) : dy;
    Floats<Row::kWidth> values = with_bias(row, op.bias, at, x(at));
    row.of(op.input_grad).write(at, differentiate(op.function, values, through_gate));
    if (is_gated) row.of(op.up_grad).write(at, product(dy, values));
  });
}

// With only a few rows, a launch to sum the bias's gradient would take longer than all the work. So
// the grid has one row, and each thread takes its columns of them all.
OPKILN_DEVICE void activate_backward_down(rows::Streamed& row, const ActivationBackwardDown& op) {
  row.for_each([&](rows::Streamed::At at) {
    Floats<rows::Streamed::kWidth> total = {};
    for (uint32_t i = 0; i < op.row_count; ++i) {
      auto values = with_bias(row, op.bias, at, row.of(op.input, i)(at));
      const auto dx = differentiate(op.function, values, row.of(op.output_grad, i)(at));
      row.of(op.input_grad, i).write(at, dx);
      total = Sum{}(total, row.of(op.input_grad).rounded(dx));
    }
    row.of(op.bias_grad).write(at, total);
  });
}

// The layer after a gate keeps the gate's output for its own backward pass. `up` is that output
// over f(input), and so need not be kept too. For that, an input too close to zero is moved off it,
// by an amount that only bf16's range can tell from zero.
template <uint32_t kWidth, typename T>
OPKILN_DEVICE Floats<kWidth> off_zero(const Vector<T, kWidth>& x) {
  return map([](float x) { return abs(x) < 0x1p-60f ? (x > 0.0f ? 0x1p-60f : -0x1p-60f) : x; }, x);
}

template <typename Row>
OPKILN_DEVICE void lean_gate(Row& row, const Activation& op) {
  const auto x = row.keep(row.of(op.input)), up = row.keep(row.of(op.up));
  row.for_each([&](typename Row::At at) {
    row.of(op.output).write(at, product(activated(op.function, off_zero(x(at))), up(at)));
  });
}

// `op.up` is the forward pass's output. Where f(input) has underflowed, so has its slope.
template <typename Row>
OPKILN_DEVICE void lean_gate_backward(Row& row, const ActivationBackward& op) {
  const auto x = row.keep(row.of(op.input)), output = row.keep(row.of(op.up));
  const auto grad = row.keep(row.of(op.output_grad));
  row.for_each([&](typename Row::At at) {
    Floats<Row::kWidth> values = off_zero(x(at));
    const auto through_function = differentiate(op.function, values, widen(grad(at)));
    const auto times_up = [](float dx, float output, float f) {
      return abs(f) < 0x1p-100f ? 0.0f : dx * (output * quick_reciprocal(f));
    };
    row.of(op.input_grad).write(at, map(times_up, through_function, output(at), values));
    row.of(op.up_grad).write(at, product(grad(at), values));
  });
}

template <typename Row>
OPKILN_DEVICE void biased_sum(Row& row, const BiasedSum& op) {
  const auto x = row.keep(row.of(op.input)), other = row.keep(row.of(op.other));
  const auto term = [&](const Floats<Row::kWidth>& exact) {
    return op.rounds_terms ? widen(round_to<Half>(exact)) : exact;
  };
  row.for_each([&](typename Row::At at) {
    row.of(op.output).write(at, Sum{}(term(with_bias(row, op.bias, at, x(at))),
                                      term(with_bias(row, op.other_bias, at, other(at)))));
  });
}

OPKILN_ROW_KERNELS(activate, rows::Mapping<4>, Activation, activate)
OPKILN_ROW_KERNELS(gate, rows::Mapping<1>, Activation, gate)
OPKILN_16_BIT_ROW_KERNELS(gate_pairs, rows::Mapping<2>, Activation, gate_pairs)
OPKILN_ROW_KERNELS(activate_backward, rows::Mapping<1>, ActivationBackward, activate_backward)
OPKILN_ROW_KERNEL(activate_backward_down_streamed, rows::Mapping<1>::kThreads,
                  rows::Streamed::kWidth, /*splits=*/true, ActivationBackwardDown,
                  activate_backward_down, rows::Streamed)
OPKILN_STREAMED_KERNEL(lean_gate, rows::Mapping<1>, Activation, lean_gate)
OPKILN_RESIDENT_KERNEL(lean_gate_bfloat16, rows::Mapping<1>, Activation, lean_gate, BFloat16)
OPKILN_STREAMED_KERNEL(lean_gate_backward, rows::Mapping<1>, ActivationBackward, lean_gate_backward)
OPKILN_RESIDENT_KERNEL(lean_gate_backward_bfloat16, rows::Mapping<1>, ActivationBackward,
                       lean_gate_backward, BFloat16)
OPKILN_16_BIT_ROW_KERNELS(biased_sum, rows::Mapping<1>, BiasedSum, biased_sum)

}  // namespace opkiln
