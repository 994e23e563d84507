// A row group: the threads that share one row, and their reductions across it.
//
// For a short row, the group is a power of two of a warp's lanes, and reduces with butterfly
// shuffles. For a long row it is the whole block, whose warps combine their results in shared
// memory (LDS). The order is fixed in both cases, so results are bitwise deterministic.
#pragma once

#include "kernels/portable/math.h"
#include "kernels/portable/reduce.h"
#include "kernels/rows/arguments.h"

namespace opkiln::rows {

constexpr uint32_t kMaxThreads = 1024;
// A streamed kernel's largest block, and the columns for each thread in a row that fits it.
constexpr uint32_t kStreamedThreads = 512, kStreamedColumns = 32;

class RowGroup {
 public:
  OPKILN_DEVICE RowGroup(const Grid& grid, bool splits_rows)
      : grid_(grid), splits_rows_(splits_rows) {
    const uint32_t in_block = thread_index() >> grid.group_shift;
    lane_ = thread_index() - in_block * grid.lanes;
    row_ = first_row_ = block_index() * grid.groups_in_block + in_block;
    if (splits_rows && grid.segments > 1) {
      row_ = first_row_ / grid.segments;
      start_ = (first_row_ - row_ * grid.segments) * grid.segment_width;
    }
  }

  // The index of the group's row.
  OPKILN_DEVICE uint32_t index() const { return row_; }

  // A group past the last row has no columns, but still takes part in its warp's shuffles.
  OPKILN_DEVICE bool exists() const { return row_ < grid_.rows; }

  // True in one thread of each row, which writes per-row results such as a mean or a scale.
  OPKILN_DEVICE bool is_leader() const { return lane_ == 0 && exists(); }

  // Advances a grid-stride loop over the rows. Once the whole block has run out of rows, it returns
  // false and goes back to the group's first row.
  OPKILN_DEVICE bool next_row() {
    const uint32_t first_of_block = row_ - (thread_index() >> grid_.group_shift);
    const bool more = grid_.rows - first_of_block > grid_.groups;
    row_ = more ? row_ + grid_.groups : first_row_;
    // opaque() stops the compiler hoisting lane addresses out of the row loop, which spills.
    lane_ = opaque(lane_);
    return more;
  }

  // sum() and largest() reduce over the row. Every thread of the block must call them, and each
  // receives the result for its own group.
  template <typename T>
  OPKILN_DEVICE T sum(T value) {
    return reduce(value, Sum{}, T{});
  }

  OPKILN_DEVICE float largest(float value) {
    return reduce(value, [](float a, float b) { return max(a, b); }, -kInfinity);
  }

 protected:
  // The number of columns in the group's segment.
  OPKILN_DEVICE uint64_t columns() const {
    if (!exists()) return 0;
    const uint64_t rest = grid_.width - start_;
    return splits_rows_ && rest > grid_.segment_width ? grid_.segment_width : rest;
  }

  const Grid& grid_;
  uint32_t lane_;       // This thread's index in its group.
  uint64_t start_ = 0;  // The segment's first column.

 private:
  template <typename T>
  struct Partials {
    T of_wave[2][kMaxThreads / 32];
  };

  template <typename T, typename Combine>
  OPKILN_DEVICE T reduce(T value, Combine combine, T identity) {
    if constexpr (OPKILN_ON_CPU) return value;
    if (grid_.lanes < kWaveSize) {
      for (uint32_t mask = grid_.lanes / 2; mask > 0; mask /= 2) {
        value = combine(value, shuffle_xor(value, mask));
      }
      return value;
    }
    value = wave_reduce(value, combine);
    if (grid_.lanes == kWaveSize) return value;

    // The partials are double-buffered, so this one barrier also protects the last call's readers.
    T* const partials = shared<Partials<T>>().of_wave[turn_ ^= 1];
    if (lane_index() == 0) partials[wave_index()] = value;
    block_barrier();
    const bool has_wave = lane_index() < grid_.lanes / kWaveSize;
    return wave_reduce(has_wave ? partials[lane_index()] : identity, combine);
  }

  bool splits_rows_;
  uint32_t first_row_;
  uint32_t row_;
  uint32_t turn_ = 0;
};

}  // namespace opkiln::rows
