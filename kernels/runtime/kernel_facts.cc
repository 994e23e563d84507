// The list of the facts that the linked families state about their kernels.
#include "kernels/runtime/kernel_facts.h"

#include <utility>

namespace opkiln {
namespace {

constinit const KernelFact* newest = nullptr;

}  // namespace

KernelFact::KernelFact(const char* kernel, const char* architectures, const char* name,
                       uint32_t value, LayoutGetter arguments)
    : kernel(kernel),
      architectures(architectures),
      name(name),
      value(value),
      arguments(arguments),
      next(std::exchange(newest, this)) {}

const KernelFact* KernelFact::first() { return newest; }

}  // namespace opkiln
