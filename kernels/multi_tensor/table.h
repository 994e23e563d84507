// How one launch is told about many tensors. Shared by the host and the kernels.
//
// The table travels by value in the kernel's arguments. One in device memory would go stale when a
// tensor moves, race with steps still queued, and could not be filled during graph capture.
#pragma once

#include <stdint.h>

namespace opkiln::multi_tensor {

// Both vendors take 4 KB of arguments, and AMD keeps 256 bytes of that for its own.
constexpr uint32_t kMaxArgumentBytes = 3840;
constexpr uint32_t kMaxOptionBytes = 128;
constexpr uint32_t kMaxOperands = 5;
constexpr uint32_t kThreads = 256;

// The elements that one block takes. One that only reads gradients takes more, to have as many
// bytes in flight, and a CPU's takes enough to pay for working out the step's constants.
constexpr uint32_t kUpdateTileSize = 2048;
constexpr uint32_t kNormTileSize = 8192;
constexpr uint32_t kCpuTileSize = 16384;

// Where a row's elements are in the optimizer, whatever their address.
struct Origin {
  uint32_t parameter;    // Its position in its group.
  uint32_t first_index;  // Of the row's first element within the parameter. It may wrap.
};

// Tensors of one size and layout that are updated together, or the same piece of each: the
// parameter, its gradient, its state and, in some kernels, a copy of the parameter.
struct TableRow {
  void* operands[kMaxOperands];
  const float* step_count;  // May be null.
  uint32_t size;
  uint32_t first_block;
  Origin origin;
};

// What a rule may add up over a parameter. Each block leaves its share, in no fixed order, and
// `add_partials` adds those in a fixed one. Atomic additions would change the bits from run to run.
constexpr uint32_t kMaxSums = 2;

struct Totals {
  float sums[kMaxSums];
  float result;  // What the rule made of them, for whoever wants to log it.
};

struct TensorTable {
  static constexpr uint32_t kMaxRows =
      (kMaxArgumentBytes - kMaxOptionBytes - 24) / sizeof(TableRow);

  float* partials;  // kMaxSums for each block, if the rule adds anything up.
  Totals* totals;   // By `Origin::parameter`, if the rule reads them.
  uint32_t row_count;
  TableRow rows[kMaxRows];
};

// What every rule is given. Python fills it in by field name.
struct StepOptions {
  // Each of these may be null. They are read by the kernel, so that the host never waits for them.
  const float* device_lr;     // Replaces `lr`.
  const float* grad_scale;    // Divides the gradients.
  const float* skip;          // Unless it holds zero, the step changes nothing.
  const float* grad_squares;  // The square of the norm that `max_grad_norm` limits.

  float lr;
  float grad_factor;  // Multiplies the gradients; -1 maximizes.
  float max_grad_norm;
  float step_count;  // For tensors with no count of their own.
  uint64_t seed;
};

// The arguments of every multi-tensor kernel. The host appends both kinds of options to the table.
template <typename Options>
struct Arguments {
  static_assert(sizeof(StepOptions) + sizeof(Options) <= kMaxOptionBytes);

  TensorTable table;
  StepOptions step;
  Options options;
};

// The arguments of `advance_step_counts`.
struct StepCounts {
  static constexpr uint32_t kMaxSize = (kMaxArgumentBytes - 16) / sizeof(float*);

  const float* skip;  // May be null. Nothing advances unless it holds zero.
  uint32_t size;
  float* counts[kMaxSize];
};

// The arguments of `add_partials`, in which each block adds up one segment.
struct Segments {
  struct Segment {
    uint32_t end;  // In blocks. It begins where the one before it ends.
    uint32_t total;
  };
  static constexpr uint32_t kMaxSize = (kMaxArgumentBytes - 24) / sizeof(Segment);

  const float* partials;
  Totals* totals;
  uint32_t keeps_totals;  // Whether to add to what they hold.
  Segment segments[kMaxSize];
};

}  // namespace opkiln::multi_tensor
