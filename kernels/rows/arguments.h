// What the arguments of every row kernel are made of. ops/_rows.py fills them in, in this order.
#pragma once

#include <stdint.h>

namespace opkiln::rows {

// Who works on what. A group of neighbouring threads takes one segment of one row.
struct Grid {
  uint64_t width;
  uint64_t segment_width;
  uint32_t segments;  // In a row. A kernel that reduces has one.
  uint32_t rows;
  uint32_t lanes;        // In a group: a power of two within a wave, or else the whole block.
  uint32_t group_shift;  // Takes a thread's index to that of its group in the block.
  uint32_t groups_in_block;
  uint32_t groups;  // Where they are fewer than the rows, the kernel calls next_row().
};

enum : uint32_t { kFloat32, kFloat16, kBFloat16 };

// A matrix whose rows are dense. With a stride of zero, it is one vector for all rows.
struct Operand {
  void* address;        // Null, if it is absent.
  uint64_t row_stride;  // In bytes.
  uint32_t dtype;
};

}  // namespace opkiln::rows
