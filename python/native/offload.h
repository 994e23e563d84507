// The Python bindings of the I/O engine in kernels/offload.
#pragma once

#include <pybind11/pybind11.h>

#include <cerrno>
#include <memory>

#include "kernels/offload/engine.h"

namespace opkiln::offload {

namespace py = pybind11;

inline void raise_unless_zero(int error) {
  if (error == 0) return;
  errno = error;
  PyErr_SetFromErrno(PyExc_OSError);
  throw py::error_already_set();
}

inline void bind(py::module_& module) {
  using namespace py::literals;
  using ReleaseGil = py::call_guard<py::gil_scoped_release>;

  py::class_<File>(module, "File")
      .def(py::init<int, int, uint32_t, uint64_t, uint64_t>(), "buffered"_a, "direct"_a,
           "alignment"_a, "device"_a, "inode"_a);

  py::class_<Outcome>(module, "Outcome").def(py::init()).def_readonly("error", &Outcome::error);

  // Dropping an engine does not close it, because in a forked child close() would never return.
  py::class_<Engine, std::unique_ptr<Engine, py::nodelete>>(module, "Engine")
      .def_static(
          "open",
          [](uint64_t block_bytes, uint32_t threads, uint32_t ring_depth) {
            Engine* engine = nullptr;
            raise_unless_zero(Engine::open({block_bytes, threads, ring_depth}, &engine));
            return engine;
          },
          "block_bytes"_a, "threads"_a, "ring_depth"_a)
      .def("close", &Engine::close, ReleaseGil())
      .def("submit",
           [](Engine& self, Outcome& outcome, const File& file, bool writes, uintptr_t address,
              uint64_t offset, uint64_t bytes, bool extends_file) {
             const auto memory = reinterpret_cast<std::byte*>(address);
             raise_unless_zero(
                 self.submit({file, writes, memory, offset, bytes, extends_file}, outcome));
           })
      .def("has_ended", [](Engine& self, const Outcome& outcome) { return self.wait(outcome, 0); })
      .def("wait", &Engine::wait, ReleaseGil());
}

}  // namespace opkiln::offload
