// Puts a quick way in front of a Python function. The frames of a wrapper and of the function that
// it calls would be a twentieth of a small op's time on the host.
#pragma once

#include <pybind11/pybind11.h>

#include <string>

namespace opkiln::shortcut {

namespace py = pybind11;

// The built-in function's `self` is a tuple of these, as the garbage collector can see into one.
enum Item { kQuick, kGeneral, kError };

inline PyObject* call(PyObject* self, PyObject* const* arguments, Py_ssize_t count,
                      PyObject* keywords) {
  const auto item = [&](Item index) { return PyTuple_GET_ITEM(self, index); };
  if (keywords == nullptr) {
    PyObject* const result = PyObject_Vectorcall(item(kQuick), arguments, count, nullptr);
    if (result != nullptr || !PyErr_ExceptionMatches(item(kError))) return result;
    PyErr_Clear();
  }
  return PyObject_Vectorcall(item(kGeneral), arguments, count, keywords);
}

struct Definition {
  std::string name, doc;
  PyMethodDef method = {name.c_str(), reinterpret_cast<PyCFunction>(uintptr_t(&call)),
                        METH_FASTCALL | METH_KEYWORDS, doc.c_str()};
};

// Returns a function that calls `quick`, or `general` if there are keywords or `quick` has raised
// `error`. It has the name and module of `general`.
inline py::object make(py::function quick, py::function general, py::type error, std::string doc) {
  auto* const definition = new Definition{general.attr("__name__").cast<std::string>(), doc};
  const py::capsule owner(definition, [](void* held) { delete static_cast<Definition*>(held); });
  const py::tuple self = py::make_tuple(quick, general, error, owner);
  const py::object module = general.attr("__module__");
  return py::reinterpret_steal<py::object>(
      PyCFunction_NewEx(&definition->method, self.ptr(), module.ptr()));
}

inline void bind(py::module_& module) { module.def("with_shortcut", make); }

}  // namespace opkiln::shortcut
