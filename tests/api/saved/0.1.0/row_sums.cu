// Adds up each row of a matrix, with one block for each row.
#include "kernels/portable/reduce.h"

constexpr uint32_t kThreads = 256;

struct RowSums {
  const float* matrix;
  float* sums;
  uint64_t columns;
};

OPKILN_KERNEL(row_sums, kThreads, RowSums) {
  const float* row = arguments.matrix + opkiln::block_index() * arguments.columns;
  float sum = 0.0f;
  for (uint64_t i = opkiln::thread_index(); i < arguments.columns; i += kThreads) sum += row[i];
  sum = opkiln::block_reduce<kThreads>(sum, opkiln::Sum{});
  if (opkiln::thread_index() == 0) arguments.sums[opkiln::block_index()] = sum;
}
