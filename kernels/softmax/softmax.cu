// Softmax along each row, forward and backward.
//
//   y = exp(x - max(x)) / sum(exp(x - max(x)))
//   dx = y * (dy - sum(y * dy))
//
// The forward pass is the three-pass safe softmax: maximum, sum, then scale. These are row kernels
// (kernels/rows/row.h): one row group reduces one row, in fp32. The group is part of a warp for a
// short row, and a whole block for a long one.
#include "kernels/rows/row.h"
#include "kernels/softmax/arguments.h"

namespace opkiln {

template <typename Row>
OPKILN_DEVICE void softmax(Row& row, const Softmax& operands) {
  using At = typename Row::At;
  const auto x = row.keep(row.of(operands.input));
  float row_max = -kInfinity, row_sum = 0.0f;
  for_each_element(row, [&](float value) { row_max = max(row_max, value); }, x);
  row_max = row.largest(row_max);

  // The subtraction comes before the product. In one FMA, a large maximum would not cancel exactly.
  const auto exponentials = row.keep([&](At at) {
    return map([&](float value) { return exp2((value - row_max) * kLog2E); }, x(at));
  });
  for_each_element(row, [&](float exponential) { row_sum += exponential; }, exponentials);
  const float scale = 1.0f / row.sum(row_sum);

  row.for_each([&](At at) {
    row.of(operands.output)
        .write(at, map([&](float exponential) { return exponential * scale; }, exponentials(at)));
  });
}

template <typename Row>
OPKILN_DEVICE void softmax_backward(Row& row, const SoftmaxBackward& operands) {
  const auto y = row.keep(row.of(operands.output)), grad = row.keep(row.of(operands.output_grad));
  float dot = 0.0f;
  for_each_element(row, [&](float y, float dy) { dot = fma(y, dy, dot); }, y, grad);
  dot = row.sum(dot);

  row.for_each([&](typename Row::At at) {
    const auto dx = map([&](float y, float dy) { return y * (dy - dot); }, y(at), grad(at));
    row.of(operands.input_grad).write(at, dx);
  });
}

using OneOperand = rows::Reducing<1024, 4>;
using TwoOperands = rows::Reducing<512, 4>;

OPKILN_ROW_KERNELS(softmax, OneOperand, Softmax, softmax)
OPKILN_ROW_KERNELS(softmax_backward, TwoOperands, SoftmaxBackward, softmax_backward)

}  // namespace opkiln
