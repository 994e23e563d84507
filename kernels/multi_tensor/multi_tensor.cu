// The kernels that serve every optimizer.
//
//   advance_step_counts  adds 1 to each count, in one block.
//   grad_squares         sums grad^2 for the global norm, with a partial sum for each block.
//   add_partials         adds up partial sums, with one block for each total.
//
// The last two make a two-stage reduction with no atomics, so the norm is bitwise deterministic.
#include "kernels/multi_tensor/elementwise.h"

namespace opkiln {

using multi_tensor::kMaxSums;
using multi_tensor::kThreads;

// Step counts live on the device, so that a replayed graph advances them too. This is a launch of
// its own because every block that updates a tensor reads its count.
OPKILN_KERNEL(advance_step_counts, kThreads, multi_tensor::StepCounts) {
  if (multi_tensor::is_skipped(arguments.skip)) return;
  for (uint32_t i = thread_index(); i < arguments.size; i += kBlockSize<kThreads>) {
    store(arguments.counts[i], load(arguments.counts[i]) + 1.0f);
  }
}

// Gradients are unscaled before they are squared, or a large loss scale would overflow the sum.
struct GradSquares : multi_tensor::Rule<0> {
  struct Options {};
  static constexpr uint32_t kReads = multi_tensor::kGrad;
  static constexpr uint32_t kWrites = 0;
  static constexpr uint32_t kSums = 1;
  static constexpr uint32_t kGpuTileSize = multi_tensor::kLongTileSize;

  OPKILN_DEVICE GradSquares(const Options&, const multi_tensor::StepContext&) {}
  OPKILN_DEVICE void measure(const Element& x, float* sums) const {
    sums[0] = fma(x.grad, x.grad, sums[0]);
  }
};

OPKILN_RULE_KERNEL(grad_squares_float32, GradSquares, Format<float>)
OPKILN_RULE_KERNEL(grad_squares_float16, GradSquares, Format<Half>)
OPKILN_RULE_KERNEL(grad_squares_bfloat16, GradSquares, Format<BFloat16>)

// The sums are in fp64, as a thread may add thousands of terms. There is one term for each tile of
// 2,048 elements or more, so even a card with few fp64 units does not notice.
OPKILN_KERNEL(add_partials, kThreads, multi_tensor::Segments) {
  constexpr uint32_t kInFlight = 8;
  constexpr uint32_t kStride = kBlockSize<kThreads>;
  const auto [end, total] = arguments.segments[block_index()];
  const uint32_t begin = block_index() == 0 ? 0 : arguments.segments[block_index() - 1].end;

  Vector<double, kMaxSums> sums{};
  for (uint64_t first = begin + thread_index(); first < end; first += kInFlight * kStride) {
    Vector<float, kMaxSums> partials[kInFlight] = {};
#pragma unroll
    for (uint32_t p = 0; p < kInFlight; ++p) {
      const uint64_t block = first + p * kStride;
      if (block < end) partials[p] = load<kMaxSums>(arguments.partials + kMaxSums * block);
    }
#pragma unroll
    for (uint32_t term = 0; term < kInFlight * kMaxSums; ++term) {
      sums.elements[term % kMaxSums] += partials[term / kMaxSums].elements[term % kMaxSums];
    }
  }
  sums = block_reduce<kThreads>(sums, Sum{});

  if (thread_index() != 0) return;
#pragma unroll
  for (uint32_t s = 0; s < kMaxSums; ++s) {
    float* address = &arguments.totals[total].sums[s];
    const double earlier = arguments.keeps_totals ? load(address) : 0.0f;
    store(address, static_cast<float>(earlier + sums.elements[s]));
  }
}

}  // namespace opkiln
