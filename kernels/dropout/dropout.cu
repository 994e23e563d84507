// Dropout, fused with the bias before it and the residual sum after it.
//
//   dropout      output = mask * scale * (input + bias)
//   dropout_add  output = mask * scale * (input + bias) + residual
//
// Each row has a mask of its own (mask.h), so the backward pass is `dropout` of the gradient, with
// the same key. These are row kernels (kernels/rows/row.h) with no reduction, and the mask does not
// depend on their form or on how they divide the rows.
#include "kernels/dropout/arguments.h"
#include "kernels/dropout/mask.h"
#include "kernels/rows/row.h"

namespace opkiln {

using rows::Floats;

// Returns a part of a row's mask, with the scale in place of its ones.
template <uint32_t kWidth>
OPKILN_DEVICE Floats<kWidth> factors(const Dropout& op, const DropoutMask& mask,
                                     rows::Packet<kWidth> at) {
  Floats<kWidth> factors;
#pragma unroll
  for (uint32_t i = 0; i < kWidth; ++i) {
    factors.elements[i] = mask.drops(at.column + i) ? 0.0f : op.randomness.scale;
  }
  return factors;
}

template <typename Row>
OPKILN_DEVICE void dropout(Row& row, const Dropout& op) {
  const auto x = row.keep(row.of(op.input));
  const DropoutMask mask(op.randomness, row.index());
  const auto multiply = [](float value, float factor) { return value * factor; };
  row.for_each([&](typename Row::At at) {
    const auto biased = with_bias(row, op.bias, at, x(at));
    row.of(op.output).write(at, map(multiply, biased, factors(op, mask, at)));
  });
}

template <typename Row>
OPKILN_DEVICE void dropout_add(Row& row, const Dropout& op) {
  const auto x = row.keep(row.of(op.input)), residual = row.keep(row.of(op.residual));
  const DropoutMask mask(op.randomness, row.index());
  const auto add = [](float value, float factor, float other) { return fma(value, factor, other); };
  row.for_each([&](typename Row::At at) {
    const auto biased = with_bias(row, op.bias, at, x(at));
    row.of(op.output).write(at, map(add, biased, factors(op, mask, at), residual(at)));
  });
}

OPKILN_ROW_KERNELS(dropout, rows::Mapping<4>, Dropout, dropout)
OPKILN_ROW_KERNELS(dropout_add, rows::Mapping<2>, Dropout, dropout_add)

}  // namespace opkiln
