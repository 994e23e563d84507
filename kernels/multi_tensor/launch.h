// The host's side of multi-tensor apply.
#pragma once

#include <cstddef>
#include <span>

#include "kernels/multi_tensor/plan.h"
#include "kernels/runtime/queue.h"

namespace opkiln::multi_tensor {

// Launches kernels over one batch of tensors. `options` are the bytes of a StepOptions, followed by
// those of the rule's own options.
class OPKILN_EXPORT Launcher {
 public:
  using Bytes = std::span<const std::byte>;

  Launcher(const Queue& queue, const Tensors& tensors) : queue_(queue), tensors_(tensors) {}

  // The number of floats that measure() and add_grad_squares() need in `partials`.
  uint64_t partials_to_measure() const { return count_partials(kUpdateTileSize); }
  uint64_t partials_for_grad_squares() const { return count_partials(kLongTileSize); }

  Status advance_step_counts(const Kernel& kernel, const float* skip) const;

  // Runs a rule that has no sums. `totals` may be null, unless the rule reads them.
  Status update(const Kernel& kernel, Bytes options, Totals* totals) const;

  // Runs a rule that has sums, and leaves each parameter's sums in its entry of `totals`.
  Status measure(const Kernel& kernel, const Kernel& add_partials, Bytes options, float* partials,
                 Totals* totals) const;

  // Sums the squares of all the gradients. The `first` batch sets `total`, and later ones add to
  // it.
  Status add_grad_squares(const Kernel& kernel, const Kernel& add_partials, Bytes step_options,
                          float* partials, Totals* total, bool first) const;

 private:
  uint32_t tile_size(uint32_t on_gpu) const { return queue_.is_cpu() ? kCpuTileSize : on_gpu; }
  uint64_t count_partials(uint32_t gpu_tile_size) const;
  Status run(const Kernel& kernel, uint32_t gpu_tile_size, Bytes options, float* partials,
             Totals* totals) const;

  Queue queue_;
  Tensors tensors_;
};

}  // namespace opkiln::multi_tensor
