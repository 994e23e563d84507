// Binds what finds and launches kernels: the GPU drivers, the CPU's kernels, and queues.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <functional>
#include <iterator>
#include <string>
#include <vector>

#include "kernels/runtime/cpu.h"
#include "kernels/runtime/driver.h"
#include "kernels/runtime/queue.h"
#include "python/native/calls.h"
#include "python/native/driver_error.h"

namespace opkiln {

// Calls `function`, whose last parameter receives a Result.
template <typename Result, typename Function, typename... Arguments>
Result result_of(Function function, Arguments&&... arguments) {
  Result result{};
  check(std::invoke(function, std::forward<Arguments>(arguments)..., &result));
  return result;
}

inline Stream as_stream(uintptr_t handle) { return reinterpret_cast<Stream>(handle); }

inline void bind_driver(py::module_& module) {
  using namespace py::literals;
  py::register_local_exception<DriverError>(module, "DriverError", PyExc_RuntimeError);

  py::class_<Kernel>(module, "Kernel");

  py::class_<Module>(module, "Module")
      .def(
          "kernel",
          [](const Module& self, const std::string& name, uint32_t shared_bytes) {
            return result_of<Kernel>(&Driver::find_kernel, self.driver, self, name.c_str(),
                                     shared_bytes);
          },
          "name"_a, "shared_bytes"_a = 0, ReleaseGil());

  py::class_<Driver, std::unique_ptr<Driver, py::nodelete>>(module, "Driver")
      .def_static("hip", [] { return result_of<Driver*>(open_hip); })
      .def_static("cuda", [] { return result_of<Driver*>(open_cuda); })
      .def_property_readonly("library_path", &Driver::library_path)
      .def(
          "device_count", [](Driver& self) { return result_of<int>(&Driver::count_devices, self); },
          ReleaseGil())
      .def(
          "architecture",
          [](Driver& self, int device) -> std::string {
            return result_of<ArchitectureName>(&Driver::get_architecture, self, device).data();
          },
          ReleaseGil())
      .def(
          "processor_count",
          [](Driver& self, int device) {
            return result_of<int>(&Driver::count_processors, self, device);
          },
          ReleaseGil())
      .def("load",
           [](Driver& self, int device, py::bytes image) {
             const char* bytes = PyBytes_AsString(image.ptr());
             const Module loaded = [&] {
               const py::gil_scoped_release released;
               return result_of<Module>(&Driver::load_module, self, device, bytes);
             }();
             image.release();  // The runtime keeps pointing into it.
             return loaded;
           })
      .def(
          "is_capturing",
          [](Driver& self, int device, uintptr_t stream) {
            return result_of<bool>(&Driver::is_capturing, self, device, as_stream(stream));
          },
          ReleaseGil())
      .def(
          "synchronize",
          [](Driver& self, int device, uintptr_t stream) {
            check(self.synchronize(device, as_stream(stream)));
          },
          ReleaseGil())
      .def("ignore_captures", [](Driver& self) { check(self.ignore_captures()); });
}

inline void bind_cpu(py::module_& module) {
  module.def("cpu_instruction_sets", [] {
    std::vector<const char*> supported;
    std::ranges::copy_if(cpu::kInstructionSets, std::back_inserter(supported), cpu::supports);
    return supported;
  });
  module.def("cpu_kernel", [](const std::string& instruction_set, const std::string& name) {
    return result_of<Kernel>(cpu::find_kernel, instruction_set.c_str(), name.c_str());
  });
}

inline void bind_queue(py::module_& module) {
  py::class_<Queue>(module, "Queue")
      .def_static("of_stream", [](uintptr_t stream) { return Queue::of_stream(as_stream(stream)); })
      .def_static("of_cpu", &Queue::of_cpu)
      .def_static("of_backlog", &Queue::of_backlog, py::keep_alive<0, 1>())
      .def(
          "launch",
          [](const Queue& queue, const Kernel& kernel, uint32_t blocks, uint32_t threads,
             std::string_view arguments) {
            check(queue.launch(kernel, blocks, threads, as_bytes(arguments)));
          },
          ReleaseGil());
}

}  // namespace opkiln
