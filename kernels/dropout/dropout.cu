// Dropout, fused with the bias before it and the residual sum after it.
//
//   dropout      output = mask * scale * (input + bias)
//   dropout_add  output = mask * scale * (input + bias) + residual
//
// The mask is a hash of a key, the row and the column, so it is never stored: the backward pass is
// `dropout` of the gradient, with the same key. These are row kernels (kernels/rows/row.h) with no
// reduction, and the mask does not depend on their form or on how they divide the rows.
#include "kernels/dropout/arguments.h"
#include "kernels/portable/hash.h"
#include "kernels/rows/row.h"

namespace opkiln {

using rows::Floats;

// One row of the mask, with the scale in place of its ones.
class Mask {
 public:
  OPKILN_DEVICE Mask(const Dropout& op, uint32_t row) : op_(op) {
    const auto key = op.key == nullptr ? Vector<uint32_t, 2>{} : load<2>(op.key);
    // mix() is one to one, so no two rows have the same inner key, or the same sequence.
    inner_key_ = mix(row + key.elements[0], key.elements[1]);
    offset_ = mix(inner_key_ + key.elements[1], key.elements[0]);
  }

  // An element's hash takes two multiplications, which hide behind its loads. Philox takes ten.
  template <uint32_t kWidth>
  OPKILN_DEVICE Floats<kWidth> operator()(rows::Packet<kWidth> at) const {
    const uint32_t first = static_cast<uint32_t>(at.column) + offset_;
    Floats<kWidth> factors;
#pragma unroll
    for (uint32_t i = 0; i < kWidth; ++i) {
      factors.elements[i] = mix(first + i, inner_key_) < op_.threshold ? 0.0f : op_.scale;
    }
    return factors;
  }

 private:
  const Dropout& op_;
  uint32_t inner_key_;
  uint32_t offset_;
};

template <typename Row>
OPKILN_DEVICE void dropout(Row& row, const Dropout& op) {
  const auto x = row.keep(row.of(op.input));
  const Mask mask(op, row.index());
  row.for_each([&](typename Row::At at) {
    const auto biased = with_bias(row, op.bias, at, x(at));
    row.of(op.output).write(at, map([](float a, float b) { return a * b; }, biased, mask(at)));
  });
}

template <typename Row>
OPKILN_DEVICE void dropout_add(Row& row, const Dropout& op) {
  const auto x = row.keep(row.of(op.input)), residual = row.keep(row.of(op.residual));
  const Mask mask(op, row.index());
  const auto add = [](float value, float factor, float other) { return fma(value, factor, other); };
  row.for_each([&](typename Row::At at) {
    const auto biased = with_bias(row, op.bias, at, x(at));
    row.of(op.output).write(at, map(add, biased, mask(at), residual(at)));
  });
}

OPKILN_ROW_KERNELS(dropout, rows::Mapping<4>, Dropout, dropout)
OPKILN_ROW_KERNELS(dropout_add, rows::Mapping<2>, Dropout, dropout_add)

}  // namespace opkiln
