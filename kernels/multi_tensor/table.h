// The arguments of multi-tensor kernels, which tell one launch about many tensors. The host and the
// kernels share this header.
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

// A tile is the elements that one block takes. A block that only reads gradients, or whose state is
// in 8 bits, takes more, to have as many bytes in flight. A CPU's takes enough to pay for working
// out the step's constants.
constexpr uint32_t kUpdateTileSize = 2048;
constexpr uint32_t kLongTileSize = 8192;
constexpr uint32_t kCpuTileSize = 16384;

// State in 8 bits has its scales in the last operand: one for each moment of a group of elements.
constexpr uint32_t kScalesOperand = kMaxOperands - 1, kScalesInGroup = 2;

// Where a row's elements are in the optimizer, whatever their address. It keys the random bits of
// stochastic rounding, and indexes the totals.
struct Origin {
  uint32_t parameter;    // The parameter's position in its group.
  uint32_t first_index;  // The index of the row's first element in the parameter. It may wrap.
};

// Tensors of one size and layout that are updated together, or the same piece of each: the
// parameter, its gradient, its state and, in some kernels, a copy of the parameter.
struct TableRow {
  void* operands[kMaxOperands];
  const float* step_count;  // If it is null, StepOptions::step_count is used.
  uint32_t size;            // The number of elements in each operand.
  uint32_t first_block;     // The first of the blocks that work on this row.
  Origin origin;
};

// The most sums that a rule may take over a parameter. Each block writes its partial sums, and
// `add_partials` adds those in a fixed order. Atomic additions would not be deterministic.
constexpr uint32_t kMaxSums = 2;

struct Totals {
  float sums[kMaxSums];
  float result;  // What the rule made of the sums, such as LAMB's trust ratio, for logging.
};

struct TensorTable {
  static constexpr uint32_t kMaxRows =
      (kMaxArgumentBytes - kMaxOptionBytes - 24) / sizeof(TableRow);

  float* partials;  // It has kMaxSums floats for each block, if the rule has sums.
  Totals* totals;   // It is indexed by `Origin::parameter`, if the rule reads totals.
  uint32_t row_count;
  TableRow rows[kMaxRows];
};

// The options that every rule is given. Python fills them in by field name.
struct StepOptions {
  // Each of these four pointers may be null. The kernel reads them, so that the host never waits
  // for the device.
  const float* device_lr;     // Replaces `lr`.
  const float* grad_scale;    // Divides the gradients.
  const float* skip;          // Unless it holds zero, the step changes nothing.
  const float* grad_squares;  // The square of the norm that `max_grad_norm` limits.

  float lr;
  float grad_factor;    // Multiplies the gradients; -1 maximizes.
  float max_grad_norm;  // The norm to which gradients are clipped, if `grad_squares` is given.
  float step_count;     // The count for tensors that have none of their own.
  uint64_t seed;        // The seed for stochastic rounding.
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

  const float* skip;  // Unless it is null or holds zero, no count advances.
  uint32_t size;
  float* counts[kMaxSize];
};

// The arguments of `add_partials`, in which each block adds up one segment.
struct Segments {
  struct Segment {
    uint32_t end;    // It counts blocks. A segment begins where the one before it ends.
    uint32_t total;  // The index in `totals` that receives the sums.
  };
  static constexpr uint32_t kMaxSize = (kMaxArgumentBytes - 24) / sizeof(Segment);

  const float* partials;
  Totals* totals;
  uint32_t keeps_totals;  // Whether to add to what they hold.
  Segment segments[kMaxSize];
};

static_assert(sizeof(TensorTable) + kMaxOptionBytes <= kMaxArgumentBytes);
static_assert(sizeof(StepCounts) <= kMaxArgumentBytes && sizeof(Segments) <= kMaxArgumentBytes);

}  // namespace opkiln::multi_tensor
