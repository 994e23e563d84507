#pragma once

#include <stdint.h>

namespace opkiln {

// own[i] becomes the sum over all ranks, taken in fp32 and in their order, and rounded once.
struct SumRanksArguments {
  void* own;           // This rank's term.
  const void* others;  // Rank r's is `r * stride` bytes further on.
  void* copy;          // Gets the sum too, unless it is null.
  uint64_t stride, count;
  uint32_t rank, ranks;
};

}  // namespace opkiln
