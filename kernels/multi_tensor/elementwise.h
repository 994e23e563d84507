// Multi-tensor apply: makes kernels, for a GPU or the CPU, in which one launch applies an
// elementwise rule (rule.h) to many tensors.
//
// The launch's table (table.h) has a row for each parameter. Each block finds its row by binary
// search, and takes one tile of that row's elements. gpu_tile.h and cpu_tile.h divide a tile
// further. If the rule has sums, each block reduces its own and writes them as partials.
#pragma once

#include "kernels/portable/reduce.h"

#if OPKILN_ON_CPU
#include "kernels/multi_tensor/cpu_tile.h"
#else
#include "kernels/multi_tensor/gpu_tile.h"
#endif

namespace opkiln::multi_tensor {

// A gradient scaler sets `skip` on the device when it finds an overflow.
OPKILN_DEVICE bool is_skipped(const float* skip) { return skip != nullptr && load(skip) != 0.0f; }

// The binary search is uniform across the block, so it runs in scalar registers, out of the cache
// that holds the kernel's arguments.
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
  if (is_skipped(arguments.step.skip)) return;
  Vector<float, kMaxSums> sums{};
  run_tile<Rule, Format>(arguments, row_of_block(arguments.table), sums.elements);
  if constexpr (Rule::kSums > 0) {
    sums = block_reduce<kThreads>(sums, Sum{});
    if (thread_index() == 0) store(arguments.table.partials + kMaxSums * block_index(), sums);
  }
}

}  // namespace opkiln::multi_tensor

// Python finds a kernel by its name: see `kernel_names` in python/opkiln/_multi_tensor/variants.py.
#define OPKILN_RULE_KERNEL(name, Rule, ...)                                             \
  OPKILN_KERNEL(name, multi_tensor::kThreads, multi_tensor::Arguments<Rule::Options>) { \
    multi_tensor::run_block<Rule, multi_tensor::__VA_ARGS__>(arguments);                \
  }

// Defines a rule's kernels for the combinations of dtypes that every optimizer takes.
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
