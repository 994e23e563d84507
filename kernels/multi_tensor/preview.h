// A preview of a step, for the CPU: it writes the parameter that a rule (rule.h) would leave,
// rounded to 16 bits, and changes neither the parameter nor its state.
//
// The operands are those of a WithGrad<T> kernel (packet.h), and then the copy. That kernel applies
// the same rule to the same floats, so the copy is exactly what it will later store, rounded. A
// preview ignores `StepOptions::skip`.
#pragma once

#include "kernels/multi_tensor/elementwise.h"

namespace opkiln::multi_tensor {

// An ordinary store first reads its cache line from memory, which would add an eighth to Adam's
// traffic. A non-temporal store of whole lines does not, and only a GPU reads the copy next.
template <typename T>
OPKILN_DEVICE void stream_run(T* aligned, const T* run) {
  using Word = uint32_t __attribute__((vector_size(64)));
#pragma unroll
  for (uint32_t i = 0; i < kRunSize * sizeof(T) / sizeof(Word); ++i) {
    __builtin_nontemporal_store(reinterpret_cast<const Word*>(run)[i],
                                reinterpret_cast<Word*>(aligned) + i);
  }
}

template <typename Rule, typename T>
OPKILN_DEVICE void preview_block(const Arguments<typename Rule::Options>& arguments) {
  const TableRow row = row_of_block(arguments.table);
  const uint32_t start = (block_index() - row.first_block) * kCpuTileSize;
  const uint64_t end = row.size - start < kCpuTileSize ? row.size : start + kCpuTileSize;
  const StepContext step(arguments.table, arguments.step, row, start);
  const Rule rule(arguments.options, step);
  const auto floats = [&](uint32_t operand) { return static_cast<float*>(row.operands[operand]); };
  const T* const grads = static_cast<T*>(row.operands[1]);
  T* const copy = static_cast<T*>(row.operands[2 + Rule::kStates]);

  for (uint64_t run = start, size; run < end; run += size) {
    for_each_operand<Rule, WithGrad<T>>(
        row, [&](auto* base) { prefetch_ahead_of_run<Rule>(base + run); });
    // A short first run brings the copy to the start of a cache line.
    size = kRunSize - reinterpret_cast<uintptr_t>(copy + run) % 64 / sizeof(T);
    if (size > end - run) size = end - run;

    alignas(64) T rounded[kRunSize];
#pragma clang loop vectorize(assume_safety) interleave(disable) unroll(disable)
    for (uint64_t i = 0; i < size; ++i) {
      typename Rule::Element x;
      x.param = floats(0)[run + i];
      x.grad = widen(load(grads + run + i)) * step.grad_factor;
#pragma unroll
      for (uint32_t s = 0; s < Rule::kStates; ++s) x.state[s] = floats(2 + s)[run + i];
      rule.update(x);
      rounded[i] = round_to<T>(x.param);
    }
    if (size == kRunSize) {
      stream_run(copy + run, rounded);
    } else {
      __builtin_memcpy(copy + run, rounded, size * sizeof(T));
    }
  }
  // Without a fence, other threads might see the block finish before its non-temporal stores.
  __builtin_ia32_sfence();
}

}  // namespace opkiln::multi_tensor

// Defines a rule's step from 16-bit gradients to float32 master weights, and that step's preview.
#define OPKILN_PREVIEWED_KERNELS(name, Rule, dtype, T)                                      \
  OPKILN_RULE_KERNEL(name##_float32_grad_##dtype, Rule, WithGrad<T>)                        \
  OPKILN_KERNEL(name##_preview_float32_grad_##dtype##_copy_##dtype, multi_tensor::kThreads, \
                multi_tensor::Arguments<Rule::Options>) {                                   \
    multi_tensor::preview_block<Rule, T>(arguments);                                        \
  }
