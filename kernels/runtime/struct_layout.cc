// The registry of the struct layouts that OPKILN_SHARE_WITH_PYTHON declares.
#include "kernels/runtime/struct_layout.h"

#include <cstring>
#include <utility>

namespace opkiln {
namespace {

constinit const NamedLayout* newest = nullptr;

}  // namespace

NamedLayout::NamedLayout(const char* name, LayoutGetter layout)
    : name_(name), layout_(layout), next_(std::exchange(newest, this)) {}

const StructLayout* NamedLayout::find(const char* name) {
  const NamedLayout* each = newest;
  while (each != nullptr && std::strcmp(each->name_, name) != 0) each = each->next_;
  return each == nullptr ? nullptr : &each->layout_();
}

}  // namespace opkiln
