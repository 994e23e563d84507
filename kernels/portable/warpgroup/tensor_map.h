// A tensor as Hopper's copy engine (TMA) knows it: a field of a kernel's arguments.
#pragma once

#include <stdint.h>

namespace opkiln {

// A tensor of 16-bit elements with five axes, of which the columns are contiguous. A copy takes a
// box of its rows and columns, and writes zeros for whatever lies outside the tensor.
//
// A planner fills in these fields. At each launch the driver replaces all 128 bytes with the
// engine's own, unpublished encoding of them, so a kernel must never read one.
struct alignas(64) TensorMap {
  struct Axis {
    uint64_t stride;  // It counts elements, and is a multiple of 8 under 2^39.
    uint32_t size;
  };

  const void* address;
  uint32_t columns;
  Axis rows, third, fourth, fifth;
  // A box has up to 256 rows, and 32 or 64 columns. Its rows arrive swizzled in spans of that
  // width.
  uint32_t box_rows, box_columns;
};
static_assert(sizeof(TensorMap) == 128);

// The indices of a box's first element.
struct Corner {
  uint32_t column, row, third, fourth, fifth;
};

}  // namespace opkiln
