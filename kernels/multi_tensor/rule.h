// The interface of an update rule, which is an optimizer's formula. A rule sees one element at a
// time in fp32, and nothing of dtypes or devices.
//
// A rule derives from `Rule`, overrides those of its constants that differ, and has:
//   Options                               the struct of its hyperparameters;
//   a constructor (Options, StepContext)  for what all elements of a tensor have in common;
//   update(Element&)                      unless it writes nothing;
//   measure(Element, float* sums)         if it has sums. It sees the values as they were stored.
#pragma once

#include "kernels/multi_tensor/table.h"
#include "kernels/portable/math.h"
#include "kernels/portable/vector.h"

namespace opkiln::multi_tensor {

enum Part : uint32_t { kParam = 1, kGrad = 2, kState = 4 };

template <uint32_t kStateTensors>
struct Rule {
  static constexpr uint32_t kStates = kStateTensors;
  static constexpr uint32_t kReads = kParam | kGrad | kState;
  static constexpr uint32_t kWrites = kParam | kState;
  static constexpr uint32_t kSums = 0;  // How many sums measure() adds to.
  static constexpr uint32_t kGpuTileSize = kUpdateTileSize;

  struct Element {
    float param;
    float grad;  // The gradient, already unscaled and clipped.
    float state[kStates > 0 ? kStates : 1];
  };
};

// What a rule knows of the optimizer's current step, for one parameter.
struct StepContext {
  float lr;
  float number;           // The step count, which starts at 1.
  float grad_factor;      // It multiplies the gradient, to unscale and clip it.
  Totals* totals;         // This parameter's sums from an earlier pass.
  bool is_first_element;  // True in the thread that has the row's first element.

  OPKILN_DEVICE StepContext(const TensorTable& table, const StepOptions& options,
                            const TableRow& row, uint32_t index)
      : lr(options.device_lr != nullptr ? load(options.device_lr) : options.lr),
        number(row.step_count != nullptr ? load(row.step_count) : options.step_count),
        grad_factor(options.grad_factor),
        totals(table.totals + row.origin.parameter),
        is_first_element(index == 0) {
    if (options.grad_scale != nullptr) grad_factor /= load(options.grad_scale);
    if (options.grad_squares != nullptr) {
      // This follows torch's clip_grad_norm_, down to its 1e-6 and to passing on a NaN.
      const float share = options.max_grad_norm / (sqrt(load(options.grad_squares)) + 1e-6f);
      grad_factor *= share > 1.0f ? 1.0f : share;
    }
  }
};

// Decoupled weight decay: returns param * (1 - share). An infinite parameter, such as a mask, is
// left alone, because the FMA would turn it into NaN.
OPKILN_DEVICE float with_decoupled_decay(float param, float share) {
  return is_finite(param) ? fma(-share, param, param) : param;
}

// L2 weight decay: returns value + weight_decay * param. A decay of zero skips the FMA, because
// zero times an infinite parameter would be NaN.
OPKILN_DEVICE float with_decay(float value, float weight_decay, float param) {
  return weight_decay != 0.0f ? fma(weight_decay, param, value) : value;
}

// An exponential moving average. Subtracting (1 - beta) * average is more exact than multiplying by
// beta, which fp32 holds less well.
OPKILN_DEVICE float moving_average(float average, float value, float one_minus_beta) {
  return fma(one_minus_beta, value, fma(-one_minus_beta, average, average));
}

}  // namespace opkiln::multi_tensor
