// Finds memory that an update would both write and use for something else.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/runtime/status.h"

namespace opkiln::multi_tensor {

struct Extent {
  uintptr_t begin;
  uint64_t bytes : 63;  // It is never zero.
  uint64_t written : 1;

  bool operator==(const Extent&) const = default;
};

// Returns whether some address is in two extents, of which at least one is written.
OPKILN_EXPORT bool has_overlap(std::span<const Extent> extents);

}  // namespace opkiln::multi_tensor
