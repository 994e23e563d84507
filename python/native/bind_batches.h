// Binds an optimizer's step: the readers that sort tensors into batches, and a batch's launches.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <functional>
#include <string_view>

#include "kernels/multi_tensor/launch.h"
#include "python/native/batcher.h"
#include "python/native/calls.h"
#include "python/native/driver_error.h"
#include "python/native/state_walker.h"
#include "python/native/tensor_reader.h"

namespace opkiln {

template <typename T>
T* at(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

inline void bind_tensors(py::module_& module) {
  using namespace py::literals;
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

inline void bind_batch(py::module_& module) {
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

}  // namespace opkiln
