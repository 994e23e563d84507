// The arguments of the kernel in column_sums.cu.
#pragma once

#include "kernels/rows/arguments.h"

namespace opkiln {

// Adds up each chunk of the input's rows into one row of the output.
struct ColumnSums {
  rows::Operand input;
  rows::Operand output;      // It has one row for each chunk.
  uint64_t width;            // The number of columns.
  uint32_t rows;             // The number of the input's rows.
  uint32_t rows_in_chunk;    // The last chunk may have fewer.
  uint32_t blocks_in_chunk;  // The blocks that lie side by side across a chunk's width.
};

}  // namespace opkiln
