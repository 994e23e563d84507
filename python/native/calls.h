// What the bindings share: calls into CPython, and from it into the core library.
#pragma once

#include <pybind11/pybind11.h>

#include <cstddef>
#include <span>
#include <string_view>

namespace opkiln {

namespace py = pybind11;

// Calls release the GIL because a driver may block: on a full queue, on another thread's graph
// capture, or on loading code. On the CPU, a launch lasts as long as its work.
using ReleaseGil = py::call_guard<py::gil_scoped_release>;

inline std::span<const std::byte> as_bytes(std::string_view text) {
  return std::as_bytes(std::span(text));
}

inline py::object checked(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline py::str interned(const char* name) { return checked(PyUnicode_InternFromString(name)); }

}  // namespace opkiln
