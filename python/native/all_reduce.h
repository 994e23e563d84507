// The Python bindings of the shared-memory all-reduce in kernels/all_reduce.
#pragma once

#include <pybind11/pybind11.h>

#include <chrono>
#include <optional>

#include "kernels/all_reduce/all_reduce.h"

namespace opkiln::all_reduce {

namespace py = pybind11;

// A Patience that lasts until the time is up, or a signal's handler raises, as on Ctrl-C.
struct Deadline {
  using Clock = std::chrono::steady_clock;

  double seconds;
  std::optional<Clock::time_point> start = std::nullopt;

  static bool lasts(void* context) {
    auto& self = *static_cast<Deadline*>(context);
    if (!self.start) self.start = Clock::now();
    const py::gil_scoped_acquire held;
    const std::chrono::duration<double> waited = Clock::now() - *self.start;
    return PyErr_CheckSignals() == 0 && waited.count() < self.seconds;
  }
};

inline void bind(py::module_& module) {
  using namespace py::literals;

  py::class_<Segment>(module, "Segment")
      .def(py::init([](uintptr_t address, int descriptor, uint32_t rank, uint32_t ranks,
                       bool has_core_each) {
             return Segment{reinterpret_cast<Mailbox*>(address), descriptor, rank, ranks,
                            has_core_each};
           }),
           "address"_a, "descriptor"_a, "rank"_a, "ranks"_a, "has_core_each"_a)
      .def_static("bytes_for", &Segment::bytes_for)
      .def(
          "sum",
          [](const Segment& self, uintptr_t address, uint64_t count, uint32_t element_bytes,
             uint32_t dtype, const Kernel& kernel, uint32_t threads, double seconds) -> py::object {
            const Term term = {reinterpret_cast<std::byte*>(address), count, element_bytes, dtype,
                               kernel};
            Deadline deadline = {seconds};
            const Result result = [&] {
              const py::gil_scoped_release released;
              return sum(self, term, threads, {&Deadline::lasts, &deadline});
            }();
            if (result.kind == Result::kSummed) return py::none();
            if (PyErr_Occurred()) throw py::error_already_set();
            return py::make_tuple(result.kind == Result::kDiffers ? "differs" : "gone",
                                  result.rank);
          });
}

}  // namespace opkiln::all_reduce
