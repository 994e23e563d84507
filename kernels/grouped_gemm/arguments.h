// The arguments of the kernels in grouped_gemm.cu.
#pragma once

#include <stdint.h>

namespace opkiln::grouped {

// Every row of a tensor starts at a multiple of 16 bytes. `depth` and `columns` are multiples of 8,
// and neither is zero.
struct GroupedGemm {
  const void* input;                     // [rows, depth]
  const void* weights;                   // [groups, depth, columns]
  void* bias;                            // [groups, columns], contiguous, or null.
  const int64_t* ends;                   // [groups]: the row after each group's last.
  void* output;                          // [rows, columns], contiguous.
  uint64_t group_stride;                 // The bytes from one group's weights to the next's.
  uint32_t input_stride, weight_stride;  // The bytes from one row to the next.
  uint32_t rows, depth, columns, groups;
  uint32_t function;  // The activation, from kernels/activation/arguments.h.
};

}  // namespace opkiln::grouped
