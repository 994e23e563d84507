// The registry of the struct layouts that OPKILN_SHARE_WITH_PYTHON declares.
#include "kernels/runtime/struct_layout.h"

#include <cstring>

namespace opkiln {
namespace {

constinit const StructLayout* shared_layouts = nullptr;

}  // namespace

void StructLayout::enlist() {
  next_ = shared_layouts;
  shared_layouts = this;
}

const StructLayout* StructLayout::find(const char* struct_name) {
  const StructLayout* layout = shared_layouts;
  while (layout != nullptr && std::strcmp(layout->name, struct_name) != 0) layout = layout->next_;
  return layout;
}

}  // namespace opkiln
