// The arguments of the kernels in sum_ranks.cu.
#pragma once

#include <stdint.h>

namespace opkiln {

// own[i] becomes the sum over all ranks, taken in fp32 and in rank order, and rounded once.
struct SumRanksArguments {
  void* own;               // This rank's term.
  const void* others;      // Rank r's term is `r * stride` bytes from here.
  void* copy;              // It receives the sum too, unless it is null.
  uint64_t stride, count;  // `count` is in elements.
  uint32_t rank, ranks;
};

}  // namespace opkiln
