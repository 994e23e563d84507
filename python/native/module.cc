// The extension module opkiln._native, which binds the core library. Its Python types are in
// python/opkiln/_native.pyi.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <functional>
#include <iterator>
#include <string>
#include <string_view>

#include "kernels/multi_tensor/launch.h"
#include "kernels/runtime/driver.h"
#include "kernels/runtime/kernel_facts.h"
#include "python/native/all_reduce.h"
#include "python/native/backlog.h"
#include "python/native/batcher.h"
#include "python/native/driver_error.h"
#include "python/native/offload.h"
#include "python/native/plans/bind.h"
#include "python/native/resources.h"
#include "python/native/shortcut.h"
#include "python/native/state_walker.h"
#include "python/native/tensor_reader.h"

namespace opkiln {
namespace {

using namespace py::literals;

// Calls release the GIL because a driver may block: on a full queue, on another thread's graph
// capture, or on loading code. On the CPU, a launch lasts as long as its work.
using ReleaseGil = py::call_guard<py::gil_scoped_release>;

// Calls `function`, whose last parameter receives a Result.
template <typename Result, typename Function, typename... Arguments>
Result result_of(Function function, Arguments&&... arguments) {
  Result result{};
  check(std::invoke(function, std::forward<Arguments>(arguments)..., &result));
  return result;
}

template <typename T>
T* at(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

Stream as_stream(uintptr_t handle) { return reinterpret_cast<Stream>(handle); }
std::span<const std::byte> as_bytes(std::string_view text) {
  return std::as_bytes(std::span(text));
}

void bind_driver(py::module_& module) {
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

void bind_cpu(py::module_& module) {
  module.def("cpu_instruction_sets", [] {
    std::vector<const char*> supported;
    std::ranges::copy_if(cpu::kInstructionSets, std::back_inserter(supported), cpu::supports);
    return supported;
  });
  module.def("cpu_kernel", [](const std::string& instruction_set, const std::string& name) {
    return result_of<Kernel>(cpu::find_kernel, instruction_set.c_str(), name.c_str());
  });
}

void bind_queue(py::module_& module) {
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

py::tuple as_python(const StructLayout& layout) {
  py::list fields;
  for (const auto& field : std::span(layout.fields, layout.field_count)) {
    const std::string format(field.format != 0, field.format);
    fields.append(py::make_tuple(field.name, field.type, field.depth, format, field.offset));
  }
  return py::make_tuple(layout.size, fields);
}

void bind_layouts(py::module_& module) {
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

void bind_tensors(py::module_& module) {
  py::class_<TensorReader>(module, "TensorReader")
      .def(py::init<py::handle, py::type, py::function, bool>(), "example"_a, "parameter_type"_a,
           "describe"_a, "use_c_functions"_a)
      .def_property_readonly("has_c_functions", &TensorReader::has_c_functions)
      .def("bump_versions", &TensorReader::bump_versions);

  py::class_<StateWalker>(module, "StateWalker")
      .def(py::init<const TensorReader&, py::dict>(), py::keep_alive<1, 2>())
      .def("columns", &StateWalker::columns);

  py::class_<Batcher>(module, "Batcher")
      .def(py::init<const TensorReader&, py::function>(), py::keep_alive<1, 2>())
      .def("add", &Batcher::add)
      .def("add_extent", &Batcher::add_extent)
      .def("has_overlap", &Batcher::has_overlap);
}

void bind_batch(py::module_& module) {
  using multi_tensor::Totals;
  module.attr("FLOATS_IN_TOTALS") = sizeof(Totals) / sizeof(float);

  py::class_<Batch>(module, "Batch")
      .def_readonly("placement", &Batch::placement)
      .def_readonly("first_row", &Batch::first_row)
      .def_property_readonly(
          "dtypes",
          [](const Batch& batch) {
            py::tuple names(std::ranges::count_if(batch.dtypes, std::identity()));
            for (size_t i = 0; i < names.size(); ++i) names[i] = batch.dtypes[i]->name;
            return names;
          })
      .def("partials_to_measure",
           [](const Batch& batch, const Queue& queue) {
             return batch.on(queue).partials_to_measure();
           })
      .def("partials_for_grad_squares",
           [](const Batch& batch, const Queue& queue) {
             return batch.on(queue).partials_for_grad_squares();
           })
      .def(
          "advance_step_counts",
          [](const Batch& batch, const Queue& queue, const Kernel& kernel, uintptr_t skip) {
            check(batch.on(queue).advance_step_counts(kernel, at<float>(skip)));
          },
          ReleaseGil())
      .def(
          "update",
          [](const Batch& batch, const Queue& queue, const Kernel& kernel, std::string_view options,
             uintptr_t totals) {
            check(batch.on(queue).update(kernel, as_bytes(options), at<Totals>(totals)));
          },
          ReleaseGil())
      .def(
          "measure",
          [](const Batch& batch, const Queue& queue, const Kernel& kernel, const Kernel& adder,
             std::string_view options, uintptr_t partials, uintptr_t totals) {
            check(batch.on(queue).measure(kernel, adder, as_bytes(options), at<float>(partials),
                                          at<Totals>(totals)));
          },
          ReleaseGil())
      .def(
          "add_grad_squares",
          [](const Batch& batch, const Queue& queue, const Kernel& kernel, const Kernel& adder,
             std::string_view options, uintptr_t partials, uintptr_t total, bool first) {
            check(batch.on(queue).add_grad_squares(kernel, adder, as_bytes(options),
                                                   at<float>(partials), at<Totals>(total), first));
          },
          ReleaseGil());
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  bind_driver(module);
  bind_cpu(module);
  backlog::bind(module);
  bind_queue(module);
  bind_layouts(module);
  bind_tensors(module);
  bind_batch(module);
  plans::bind(module);
  shortcut::bind(module);
  resources::bind(module);
  all_reduce::bind(module);
  offload::bind(module);
}

}  // namespace opkiln
