// Binds a backlog of CPU launches, which runs without the GIL and takes it back at each milestone.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <vector>

#include "kernels/multi_tensor/table.h"
#include "kernels/runtime/backlog.h"

namespace opkiln::backlog {

namespace py = pybind11;

// An error in `on_reaching` cancels the rest, and is raised once no helper is writing.
inline void run(cpu::Backlog& backlog, uint32_t threads, const std::vector<uint32_t>& milestones,
                const py::object& on_reaching) {
  std::optional<py::error_already_set> failure;
  {
    const py::gil_scoped_release released;
    backlog.run(threads, milestones, [&](size_t index) {
      const py::gil_scoped_acquire acquired;
      try {
        on_reaching(index);
      } catch (const py::error_already_set& error) {
        failure = error;
        backlog.cancel();
      }
    });
  }
  if (failure) throw *failure;
}

inline void bind(py::module_& module) {
  using namespace py::literals;
  module.attr("CPU_TILE_SIZE") = multi_tensor::kCpuTileSize;
  py::class_<cpu::Backlog>(module, "Backlog")
      .def(py::init())
      .def_property_readonly("blocks", &cpu::Backlog::blocks)
      .def("run", run, "threads"_a, "milestones"_a = py::tuple(), "on_reaching"_a = py::none())
      .def("cancel", &cpu::Backlog::cancel);
}

}  // namespace opkiln::backlog
