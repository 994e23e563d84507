// Sums a tensor over the ranks of one host, which all get the same bits.
#pragma once

#include "kernels/all_reduce/barrier.h"
#include "kernels/all_reduce/segment.h"
#include "kernels/runtime/driver.h"

namespace opkiln::all_reduce {

struct Term {
  std::byte* memory;
  uint64_t count;
  uint32_t element_bytes;
  uint32_t dtype;  // Any number that all ranks use for it.
  Kernel kernel;   // That dtype's `sum_ranks`.
};

struct Result {
  enum Kind {
    kSummed,
    kDiffers,  // `rank` has another size or dtype. Nothing was written, and all ranks know.
    kGone,     // `rank` has died or given up. Every later call fails too.
  } kind;
  uint32_t rank;
};

// One thread of each rank calls this at a time. `patience` is asked only until all have come.
OPKILN_EXPORT Result sum(const Segment& segment, const Term& term, uint32_t threads,
                         const Patience& patience);

}  // namespace opkiln::all_reduce
