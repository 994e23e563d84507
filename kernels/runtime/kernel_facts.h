// What the host must know to launch a kernel: its argument struct and its geometry.
//
// The facts come from the kernel's own source. That is compiled for the host once for each kind
// of GPU, with kernels/portable/vendor/facts.h, which keeps the facts and none of the code.
#pragma once

#include <cstdint>

#include "kernels/runtime/struct_layout.h"

namespace opkiln {

// One number of a kernel's geometry. The one named `threads` comes with the kernel's struct.
class OPKILN_EXPORT KernelFact {
 public:
  KernelFact(const char* kernel, const char* architectures, const char* name, uint32_t value,
             LayoutGetter arguments = nullptr);

  // Returns the head of the list of all facts.
  static const KernelFact* first();

  const char* const kernel;
  const char* const architectures;  // Those for which it holds, joined by `+`.
  const char* const name;
  const uint32_t value;
  const LayoutGetter arguments;
  const KernelFact* const next;
};

}  // namespace opkiln
