// One block of a multi-tensor kernel on the CPU. A single thread takes a tile of kCpuTileSize
// elements, in runs of kRunSize that the compiler vectorizes.
#pragma once

#include "kernels/multi_tensor/packet.h"
#include "kernels/portable/lanes.h"

namespace opkiln::multi_tensor {

// Each position in a run has sums of its own, so the order of the additions does not depend on the
// SIMD width, and every instruction set gives the same bits.
constexpr uint32_t kRunSize = 64;

// Software prefetching helps because one core's bandwidth is set by its misses in flight, and the
// hardware's own prefetchers stop at every 4 KB page. A rule with one state has so little
// arithmetic that a long lead only crowds the misses: on an EPYC, half of it is a tenth faster.
template <typename Rule, typename T>
OPKILN_DEVICE void prefetch_ahead_of_run(const T* elements) {
  constexpr uint32_t kLeadBytes = Rule::kStates == 1 ? 512 : 1024, kLineBytes = 64;
#pragma unroll
  for (uint32_t line = 0; line < kRunSize * sizeof(T); line += kLineBytes) {
    __builtin_prefetch(reinterpret_cast<const char*>(elements) + kLeadBytes + line);
  }
}

// Applies the rule to this block's tile, and adds the tile's share to `sums`.
template <typename Rule, typename Format>
OPKILN_DEVICE void run_tile(const Arguments<typename Rule::Options>& arguments,
                            const TableRow& shared_row, float* sums) {
  const TableRow row = shared_row;  // No store can alias a copy, so it stays in registers.
  const uint32_t start = (block_index() - row.first_block) * kCpuTileSize;
  const uint64_t end = row.size - start < kCpuTileSize ? row.size : start + kCpuTileSize;
  const StepContext step(arguments.table, arguments.step, row, start);
  const Noise noise(arguments.step.seed, step.number, row.origin);
  const Rule rule(arguments.options, step);

  float by_position[kMaxSums][kRunSize] = {};
  for (uint64_t run = start; run < end; run += kRunSize) {
    for_each_operand<Rule, Format>(row,
                                   [&](auto* base) { prefetch_ahead_of_run<Rule>(base + run); });
    const uint64_t size = end - run < kRunSize ? end - run : kRunSize;

    // The host has checked that nothing overlaps an operand that is written. If this loop ever
    // fails to vectorize, the build stops.
#pragma clang loop vectorize(assume_safety) interleave(disable) unroll(disable)
    for (uint64_t i = 0; i < size; ++i) {
      float terms[kMaxSums] = {by_position[0][i], by_position[1][i]};
      Packet<Rule, Format, 1> packet;
      packet.read(row, run + i);
      packet.apply(rule, step.grad_factor, noise, run + i, terms);
      packet.write(row, run + i);
      if constexpr (Rule::kSums > 0) by_position[0][i] = terms[0];
      if constexpr (Rule::kSums > 1) by_position[1][i] = terms[1];
    }
  }

  for (uint32_t s = 0; s != Rule::kSums; ++s) {
    for (const float term : by_position[s]) sums[s] += term;
  }
}

}  // namespace opkiln::multi_tensor
