// Sums each row of a matrix: sums[i] = matrix[i][0] + ... + matrix[i][columns - 1].
//
// One block takes one row. Its threads stride along the row, and a block reduction adds up their
// partial sums in a fixed order, so the result is deterministic.
#include "kernels/portable/reduce.h"

constexpr uint32_t kThreads = 256;

struct RowSums {
  const float* matrix;  // Contiguous, with one row for each block.
  float* sums;          // Receives one sum for each row.
  uint64_t columns;
};

OPKILN_KERNEL(row_sums, kThreads, RowSums) {
  const float* row = arguments.matrix + opkiln::block_index() * arguments.columns;
  float sum = 0.0f;
  for (uint64_t i = opkiln::thread_index(); i < arguments.columns; i += kThreads) sum += row[i];
  sum = opkiln::block_reduce<kThreads>(sum, opkiln::Sum{});
  if (opkiln::thread_index() == 0) arguments.sums[opkiln::block_index()] = sum;
}
