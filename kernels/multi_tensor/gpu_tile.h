// One block of a multi-tensor kernel on a GPU. The block's threads take turns along its tile, a
// vector each, so that accesses are coalesced. A tile that is misaligned, or that ends inside a
// vector, is taken one element at a time.
#pragma once

#include "kernels/multi_tensor/packet.h"
#include "kernels/portable/lanes.h"

namespace opkiln::multi_tensor {

template <typename Rule, typename Format, uint32_t kWidth>
OPKILN_DEVICE void run_packets(const Arguments<typename Rule::Options>& arguments,
                               const TableRow& row, uint32_t tile_start, float* sums) {
  constexpr uint32_t kStride = kThreads * kWidth;
  constexpr uint32_t kPackets = Rule::kGpuTileSize / kStride;
  static_assert(Rule::kGpuTileSize % kStride == 0);
  const uint32_t start = tile_start + thread_index() * kWidth;
  if (start >= row.size) return;

  // Bandwidth comes from bytes in flight, so every load is issued before anything waits for one.
  Packet<Rule, Format, kWidth> packets[kPackets];
#pragma unroll
  for (uint32_t p = 0; p < kPackets; ++p) {
    const uint32_t index = start + p * kStride;
    if (index >= row.size) break;
    packets[p].read(row, index);
  }

  const StepContext step(arguments.table, arguments.step, row, start);
  const Noise noise(arguments.step.seed, step.number, row.origin);
  const Rule rule(arguments.options, step);

#pragma unroll
  for (uint32_t p = 0; p < kPackets; ++p) {
    const uint32_t index = start + p * kStride;
    if (index >= row.size) break;
    packets[p].apply(rule, step.grad_factor, noise, index, sums);
    packets[p].write(row, index);
  }
}

// Applies the rule to this thread's part of the block's tile, and adds its share to `sums`.
template <typename Rule, typename Format>
OPKILN_DEVICE void run_tile(const Arguments<typename Rule::Options>& arguments, const TableRow& row,
                            float* sums) {
  // The widest operand moves 16 bytes a lane. Narrower ones move less, and so all stay coalesced.
  constexpr bool kAnyFloat = sizeof(typename Format::Param) + sizeof(typename Format::State) > 4;
  constexpr uint32_t kWidth = kWidestAccess / (kAnyFloat ? 4 : 2);

  uintptr_t misalignment = 0;
  for_each_operand<Rule, Format>(row, [&](auto* elements) {
    misalignment |= reinterpret_cast<uintptr_t>(elements) % (kWidth * sizeof(*elements));
  });
  const uint32_t start = (block_index() - row.first_block) * Rule::kGpuTileSize;
  const uint32_t remaining = row.size - start;

  if (misalignment == 0 && (remaining >= Rule::kGpuTileSize || remaining % kWidth == 0)) {
    run_packets<Rule, Format, kWidth>(arguments, row, start, sums);
  } else {
    run_packets<Rule, Format, 1>(arguments, row, start, sums);
  }
}

}  // namespace opkiln::multi_tensor
