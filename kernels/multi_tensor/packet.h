// One thread's vector of contiguous elements from each operand. A Packet loads them, converts them
// to fp32, applies a rule, and rounds and stores the results.
#pragma once

#include "kernels/multi_tensor/noise.h"
#include "kernels/multi_tensor/rule.h"
#include "kernels/portable/floats.h"
#include "kernels/portable/vector.h"

namespace opkiln::multi_tensor {

// The dtypes in which a parameter's operands are stored. Each variant below changes one thing.
template <typename ParamType, typename StateType = ParamType>
struct Format {
  using Param = ParamType;
  using Grad = ParamType;
  using State = StateType;
  using Copy = ParamType;
  static constexpr bool kHasCopy = false;
  static constexpr bool kStochastic = false;
};

// This variant rounds to bf16 stochastically.
template <typename ParamType, typename StateType = ParamType>
struct Stochastic : Format<ParamType, StateType> {
  static constexpr bool kStochastic = true;
};

// This variant has master weights in fp32, and gradients in T.
template <typename T>
struct WithGrad : Format<float> {
  using Grad = T;
};

// This variant has master weights in fp32, and also writes the model's copy of them in T.
template <typename T>
struct WithCopy : Format<float> {
  using Copy = T;
  static constexpr bool kHasCopy = true;
};

// Calls `visit` with a typed pointer to each operand that the kernel touches.
template <typename Rule, typename Format, typename Visit>
OPKILN_DEVICE void for_each_operand(const TableRow& row, Visit visit) {
  constexpr uint32_t kParts = Rule::kReads | Rule::kWrites;
  if constexpr (kParts & kParam) visit(static_cast<typename Format::Param*>(row.operands[0]));
  if constexpr (kParts & kGrad) visit(static_cast<typename Format::Grad*>(row.operands[1]));
  if constexpr (kParts & kState) {
#pragma unroll
    for (uint32_t s = 0; s < Rule::kStates; ++s) {
      visit(static_cast<typename Format::State*>(row.operands[2 + s]));
    }
  }
  if constexpr (Format::kHasCopy) {
    visit(static_cast<typename Format::Copy*>(row.operands[2 + Rule::kStates]));
  }
}

template <typename Rule, typename Format, uint32_t kWidth>
class Packet {
 public:
  OPKILN_DEVICE void read(const TableRow& row, uint64_t index) {
    if constexpr (Rule::kReads & kParam) read(row.operands[0], index, param_);
    if constexpr (Rule::kReads & kGrad) read(row.operands[1], index, grad_);
    if constexpr (Rule::kReads & kState) {
#pragma unroll
      for (uint32_t s = 0; s < kStates; ++s) read(row.operands[2 + s], index, state_[s]);
    }
  }

  OPKILN_DEVICE void apply(const Rule& rule, float grad_factor, const Noise& noise, uint32_t index,
                           float* sums) {
#pragma unroll
    for (uint32_t i = 0; i < kWidth; ++i) {
      if constexpr (Rule::kWrites != 0) {
        Element x = get(i, grad_factor);
        rule.update(x);
        set(i, x, noise.of_element(index + i));
      }
      if constexpr (Rule::kSums > 0) rule.measure(get(i, grad_factor), sums);
    }
  }

  OPKILN_DEVICE void write(const TableRow& row, uint64_t index) const {
    if constexpr (Rule::kWrites & kParam) write(row.operands[0], index, param_);
    if constexpr (Rule::kWrites & kState) {
#pragma unroll
      for (uint32_t s = 0; s < kStates; ++s) write(row.operands[2 + s], index, state_[s]);
    }
    if constexpr (Format::kHasCopy) write(row.operands[2 + kStates], index, copy_);
  }

 private:
  using Element = typename Rule::Element;
  static constexpr uint32_t kStates = Rule::kStates;

  template <typename T>
  static OPKILN_DEVICE void read(const void* base, uint64_t index, Vector<T, kWidth>& vector) {
    vector = load<kWidth>(static_cast<const T*>(base) + index);
  }

  template <typename T>
  static OPKILN_DEVICE void write(void* base, uint64_t index, const Vector<T, kWidth>& vector) {
    store(static_cast<T*>(base) + index, vector);
  }

  template <typename T>
  static OPKILN_DEVICE void round(float x, uint32_t /*random_bits*/, T& stored) {
    stored = round_to<T>(x);
  }

  static OPKILN_DEVICE void round(float x, uint32_t random_bits, BFloat16& stored) {
    stored = Format::kStochastic ? round_stochastically(x, random_bits) : round_to<BFloat16>(x);
  }

  OPKILN_DEVICE Element get(uint32_t i, float grad_factor) const {
    Element x{};
    if constexpr (Rule::kReads & kParam) x.param = widen(param_.elements[i]);
    if constexpr (Rule::kReads & kGrad) x.grad = widen(grad_.elements[i]) * grad_factor;
    if constexpr (Rule::kReads & kState) {
#pragma unroll
      for (uint32_t s = 0; s < kStates; ++s) x.state[s] = widen(state_[s].elements[i]);
    }
    return x;
  }

  OPKILN_DEVICE void set(uint32_t i, const Element& x, uint32_t hash) {
    if constexpr (Rule::kWrites & kParam) {
      round(x.param, Noise::for_operand(hash, 0), param_.elements[i]);
    }
    if constexpr (Rule::kWrites & kState) {
#pragma unroll
      for (uint32_t s = 0; s < kStates; ++s) {
        round(x.state[s], Noise::for_operand(hash, 1 + s), state_[s].elements[i]);
      }
    }
    if constexpr (Format::kHasCopy) copy_.elements[i] = round_to<typename Format::Copy>(x.param);
  }

  Vector<typename Format::Param, kWidth> param_;
  Vector<typename Format::Grad, kWidth> grad_;
  Vector<typename Format::State, kWidth> state_[kStates > 0 ? kStates : 1];
  Vector<typename Format::Copy, kWidth> copy_;
};

}  // namespace opkiln::multi_tensor
