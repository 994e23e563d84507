// Binds what the compiler recorded of each kernel: its argument struct's layout, and its geometry.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <span>
#include <string>
#include <string_view>

#include "kernels/runtime/kernel_facts.h"
#include "python/native/calls.h"

namespace opkiln {

inline py::tuple as_python(const StructLayout& layout) {
  py::list fields;
  for (const auto& field : std::span(layout.fields, layout.field_count)) {
    const std::string format(field.format != 0, field.format);
    fields.append(py::make_tuple(field.name, field.type, field.depth, format, field.offset));
  }
  return py::make_tuple(layout.size, fields);
}

inline void bind_layouts(py::module_& module) {
  module.def("struct_layout", [](const std::string& name) {
    const StructLayout* layout = NamedLayout::find(name.c_str());
    if (layout == nullptr) throw py::key_error(name);
    return as_python(*layout);
  });
  module.def("kernel_facts", [](std::string_view kernel, const std::string& architecture) {
    const std::string wanted = '+' + architecture + '+';
    py::object arguments = py::none();
    py::dict geometry;
    for (const KernelFact* fact = KernelFact::first(); fact != nullptr; fact = fact->next) {
      if (fact->kernel != kernel) continue;
      if (('+' + std::string(fact->architectures) + '+').find(wanted) == std::string::npos)
        continue;
      geometry[fact->name] = fact->value;
      if (fact->arguments != nullptr) arguments = as_python(fact->arguments());
    }
    return py::make_tuple(arguments, geometry);
  });
}

}  // namespace opkiln
