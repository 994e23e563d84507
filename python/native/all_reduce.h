// The Python bindings of the shared-memory all-reduce in kernels/all_reduce.
#pragma once

#include <pybind11/pybind11.h>
#include <sys/mman.h>

#include <chrono>
#include <mutex>
#include <optional>

#include "kernels/all_reduce/all_reduce.h"
#include "python/native/resources.h"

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

// One rank's mapping of a segment. Its threads take turns.
class MappedSegment {
 public:
  MappedSegment(int descriptor, uint32_t rank, uint32_t ranks, bool has_core_each, double seconds)
      : seconds_(seconds) {
    if (ranks < 2) throw py::value_error("A segment needs two or more ranks.");
    void* memory =
        mmap(nullptr, Segment::bytes_for(ranks), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (memory == MAP_FAILED) resources::raise_unless_zero(errno);
    segment_ = {static_cast<Mailbox*>(memory), descriptor, rank, ranks, has_core_each};
  }
  ~MappedSegment() { munmap(segment_.mailboxes, Segment::bytes_for(segment_.ranks)); }

  // Returns None, or what went wrong and at which rank. `receipt` gets an item if the others were
  // told of this call, which a caller that is interrupted could not otherwise know.
  py::object sum(py::list receipt, uintptr_t address, uint64_t count, uint32_t element_bytes,
                 uint32_t kind, const Kernel* kernel, uint32_t threads) {
    const Term term = {reinterpret_cast<std::byte*>(address), count, element_bytes, kind,
                       kernel ? *kernel : Kernel{}};
    receipt.append(py::none());
    Result result;
    in_turn([&](auto patience) { result = all_reduce::sum(segment_, term, threads, patience); });
    if (result.kind == Result::kSummed) return py::none();
    constexpr const char* kNames[] = {"summed", "differs", "refused", "gone"};
    return py::make_tuple(kNames[result.kind], result.rank);
  }

  void refuse() {
    in_turn([&](auto patience) { all_reduce::refuse(segment_, patience); });
  }

 private:
  void in_turn(const auto& call) {
    Deadline deadline = {seconds_};
    {
      const py::gil_scoped_release released;
      const std::lock_guard lock(mutex_);
      call(Patience{&Deadline::lasts, &deadline});
    }
    if (PyErr_Occurred()) throw py::error_already_set();
  }

  Segment segment_;
  const double seconds_;
  std::mutex mutex_;
};

inline void bind(py::module_& module) {
  using namespace py::literals;

  py::class_<MappedSegment>(module, "Segment")
      .def(py::init<int, uint32_t, uint32_t, bool, double>(), "descriptor"_a, "rank"_a, "ranks"_a,
           "has_core_each"_a, "seconds"_a)
      .def_static("bytes_for", &Segment::bytes_for)
      .def("sum", &MappedSegment::sum)
      .def("refuse", &MappedSegment::refuse);
}

}  // namespace opkiln::all_reduce
