#pragma once

#include "kernels/rows/arguments.h"

namespace opkiln {

// Adds up each chunk of the input's rows into one row of the output.
struct ColumnSums {
  rows::Operand input;
  rows::Operand output;
  uint64_t width;
  uint32_t rows;
  uint32_t rows_in_chunk;
  uint32_t blocks_in_chunk;
};

}  // namespace opkiln
