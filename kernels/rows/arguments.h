// The parts from which every row kernel's arguments are made. python/opkiln/_core/row_kernels.py
// fills them in.
#pragma once

#include <stdint.h>

namespace opkiln::rows {

// How a [rows, width] matrix is divided among threads. A row group is a run of neighbouring threads
// that takes one segment of one row.
struct Grid {
  uint64_t width;          // The number of columns.
  uint64_t segment_width;  // The columns in a segment. A row's last may have fewer.
  uint32_t segments;       // The segments in a row. A kernel that reduces has one.
  uint32_t rows;
  // The threads in a row group: a power of two up to the warp size, or else the whole block.
  uint32_t lanes;
  // thread_index() >> group_shift is the index of a thread's group in its block.
  uint32_t group_shift;
  uint32_t groups_in_block;
  // The groups in the whole launch. If they are fewer than the rows, the kernel calls next_row().
  uint32_t groups;
};

// The values of Operand::dtype.
enum : uint32_t { kFloat32, kFloat16, kBFloat16 };

// A matrix whose rows are each contiguous.
struct Operand {
  void* address;        // It is null if the operand is absent.
  uint64_t row_stride;  // In bytes.
  uint32_t dtype;
};

// One vector that all rows share, such as a bias. Its stride is zero.
using PerColumn = Operand;

}  // namespace opkiln::rows
