// Makes kernels of a rule, for a GPU or the CPU. Each block takes one tile of one row of the table.
#pragma once

#include "kernels/portable/reduce.h"

#if OPKILN_ON_CPU
#include "kernels/multi_tensor/cpu_tile.h"
#else
#include "kernels/multi_tensor/gpu_tile.h"
#endif

namespace opkiln::multi_tensor {

// The search is the same for the whole block, so it runs in scalar registers, out of the cache
// that holds the arguments.
OPKILN_DEVICE const TableRow& row_of_block(const TensorTable& table) {
  uint32_t first = 0;
  for (uint32_t remaining = table.row_count; remaining > 1;) {
    const uint32_t half = remaining / 2;
    if (table.rows[first + half].first_block <= block_index()) first += half;
    remaining -= half;
  }
  return table.rows[first];
}

template <typename Rule, typename Format>
OPKILN_DEVICE void run_block(const Arguments<typename Rule::Options>& arguments) {
  if (arguments.step.skip != nullptr && load(arguments.step.skip) != 0.0f) return;
  Vector<float, kMaxSums> sums{};
  run_tile<Rule, Format>(arguments, row_of_block(arguments.table), sums.elements);
  if constexpr (Rule::kSums > 0) {
    sums = block_reduce<kThreads>(sums, Sum{});
    if (thread_index() == 0) store(arguments.table.partials + kMaxSums * block_index(), sums);
  }
}

}  // namespace opkiln::multi_tensor

// Python finds a kernel by its name: see `kernel_names` in opkiln/ops/_formats.py.
#define OPKILN_RULE_KERNEL(name, Rule, ...)                                             \
  OPKILN_KERNEL(name, multi_tensor::kThreads, multi_tensor::Arguments<Rule::Options>) { \
    multi_tensor::run_block<Rule, multi_tensor::__VA_ARGS__>(arguments);                \
  }

// The formats that every optimizer takes.
#define OPKILN_RULE_KERNELS(name, Rule)                                                           \
  OPKILN_RULE_KERNEL(name##_float32, Rule, Format<float>)                                         \
  OPKILN_RULE_KERNEL(name##_float16, Rule, Format<Half>)                                          \
  OPKILN_RULE_KERNEL(name##_bfloat16, Rule, Format<BFloat16>)                                     \
  OPKILN_RULE_KERNEL(name##_float32_state_bfloat16, Rule, Format<float, BFloat16>)                \
  OPKILN_RULE_KERNEL(name##_float16_state_float32, Rule, Format<Half, float>)                     \
  OPKILN_RULE_KERNEL(name##_bfloat16_state_float32, Rule, Format<BFloat16, float>)                \
  OPKILN_RULE_KERNEL(name##_bfloat16_stochastic, Rule, Stochastic<BFloat16>)                      \
  OPKILN_RULE_KERNEL(name##_float32_state_bfloat16_stochastic, Rule, Stochastic<float, BFloat16>) \
  OPKILN_RULE_KERNEL(name##_bfloat16_state_float32_stochastic, Rule, Stochastic<BFloat16, float>)
