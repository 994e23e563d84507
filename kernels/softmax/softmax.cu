#include "kernels/rows/row.h"
#include "kernels/softmax/arguments.h"

namespace opkiln {

template <typename Row>
OPKILN_DEVICE void softmax(Row& row, const Softmax& operands) {
  using At = typename Row::At;
  const auto x = row.keep(row.of(operands.input));
  float peak = -kInfinity, total = 0.0f;
  for_each_element(row, [&](float value) { peak = max(peak, value); }, x);
  peak = row.largest(peak);

  // Subtracting comes first. Fused with the product, a large peak would not cancel exactly.
  const auto powers = row.keep([&](At at) {
    return map([&](float value) { return exp2((value - peak) * kLog2E); }, x(at));
  });
  for_each_element(row, [&](float power) { total += power; }, powers);
  const float scale = 1.0f / row.sum(total);

  row.for_each([&](At at) {
    row.of(operands.output).write(at, map([&](float power) { return power * scale; }, powers(at)));
  });
}

template <typename Row>
OPKILN_DEVICE void softmax_backward(Row& row, const SoftmaxBackward& operands) {
  const auto y = row.keep(row.of(operands.output)), grad = row.keep(row.of(operands.output_grad));
  float along = 0.0f;
  for_each_element(row, [&](float y, float dy) { along = fma(y, dy, along); }, y, grad);
  along = row.sum(along);

  row.for_each([&](typename Row::At at) {
    const auto dx = map([&](float y, float dy) { return y * (dy - along); }, y(at), grad(at));
    row.of(operands.input_grad).write(at, dx);
  });
}

using OneOperand = rows::Reducing<1024, 4>;
using TwoOperands = rows::Reducing<512, 4>;

OPKILN_ROW_KERNELS(softmax, OneOperand, Softmax, softmax)
OPKILN_ROW_KERNELS(softmax_backward, TwoOperands, SoftmaxBackward, softmax_backward)

}  // namespace opkiln
