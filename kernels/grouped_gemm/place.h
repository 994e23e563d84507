// Which part of which group's output a block computes, and which part of that a warp does.
//
// The groups' sizes are known only on the GPU. So the host launches enough blocks for the worst
// case, and each finds its place from a prefix sum of the blocks that the groups need.
#pragma once

#include "kernels/grouped_gemm/arguments.h"
#include "kernels/moe/scan.h"
#include "kernels/portable/integers.h"
#include "kernels/portable/reduce.h"

namespace opkiln::grouped {

struct Place {
  uint32_t group;
  uint32_t top, left;  // The block's first row and column of the output.
  uint32_t height;     // The group's rows from `top` on. It is zero in a block that is not needed.
};

struct Rows {
  uint32_t first, count;
};

// Whatever `ends` holds, the rows are within the matrix. A group past the last has none.
OPKILN_DEVICE Rows rows_of(const GroupedGemm& job, uint32_t group) {
  const auto end_of = [&](uint32_t index) -> uint32_t {
    const int64_t end = load(job.ends + smaller(index, job.groups - 1));
    return end < 0 ? 0 : end < job.rows ? end : job.rows;
  };
  const uint32_t end = end_of(group), first = group == 0 ? 0 : end_of(group - 1);
  return {first, end - smaller(first, end)};
}

// A panel is a block's height of one group's rows. A group's blocks go down its panels first, so
// those that read the same weights run together, and the weights come from memory only once.
template <typename V>
OPKILN_DEVICE Place place_of_block(const GroupedGemm& job) {
  const uint32_t across = ceil_div(job.columns, V::kColumns);
  uint32_t block = block_index();  // It counts from the start of the group `first`.
  for (uint32_t first = 0; first < job.groups; first += kWaveSize) {
    const uint32_t own = across * ceil_div(rows_of(job, first + lane_index()).count, V::kRows);
    const Scan scan = wave_scan(own);
    if (block >= scan.total) {
      block -= scan.total;
      continue;
    }
    const bool is_earlier = scan.before + own <= block;
    const auto earlier = wave_reduce(Vector<uint32_t, 2>{is_earlier, is_earlier ? own : 0}, Sum{});
    const uint32_t group = first + earlier[0];
    const Rows rows = rows_of(job, group);
    if (rows.count == 0) break;  // The sums have overflowed, which takes `ends` out of order.
    block -= earlier[1];
    const uint32_t panels = ceil_div(rows.count, V::kRows), skipped = block % panels * V::kRows;
    return {group, rows.first + skipped, block / panels * V::kColumns, rows.count - skipped};
  }
  return {};
}

// The warp's row and column among those of its block.
template <typename V>
OPKILN_DEVICE uint32_t warp_row() {
  return wave_index() / V::kWarpsAcross % V::kWarpsDown;
}

template <typename V>
OPKILN_DEVICE uint32_t warp_column() {
  return wave_index() % V::kWarpsAcross;
}

}  // namespace opkiln::grouped
