// The Python bindings of the I/O engine in kernels/offload. Whatever Python drops, and in whatever
// order, no thread is left behind and no transfer outlives its memory.
#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

#include <memory>
#include <utility>

#include "kernels/offload/engine.h"
#include "python/native/calls.h"
#include "python/native/resources.h"

namespace opkiln::offload {

namespace py = pybind11;
using resources::raise_unless_zero;

// An engine that is closed when it is dropped.
class OwnedEngine {
 public:
  OwnedEngine(uint64_t block_bytes, uint32_t threads, uint32_t ring_depth) {
    raise_unless_zero(Engine::open({block_bytes, threads, ring_depth}, &engine_));
  }
  ~OwnedEngine() {
    if (has_its_threads()) Engine::close(engine_);
  }

  // A forked child has none of the threads, and would wait for them forever.
  bool has_its_threads() const { return getpid() == process_; }
  Engine& get() const { return *engine_; }

 private:
  const pid_t process_ = getpid();
  Engine* engine_ = nullptr;
};

// The transfers of one request, which are cancelled if it is dropped.
class Job {
 public:
  // `owners` holds whatever owns the descriptors and the memory.
  Job(std::shared_ptr<OwnedEngine> engine, const File& file, bool writes, py::list owners)
      : engine_(std::move(engine)), file_(file), writes_(writes), owners_(std::move(owners)) {}
  ~Job() {
    if (engine_->has_its_threads()) cancel();
  }

  int error() const { return outcome_.error; }

  void submit(uintptr_t address, uint64_t offset, uint64_t bytes, bool extends_file) {
    const auto memory = reinterpret_cast<std::byte*>(address);
    raise_unless_zero(
        engine().submit({file_, writes_, memory, offset, bytes, extends_file}, outcome_));
  }
  void lengthen(uint64_t offset, uint64_t bytes) {
    raise_unless_zero(engine().lengthen(file_, offset, bytes, outcome_));
  }
  void hold(bool is_held) { engine().hold(outcome_, is_held); }
  void cancel() { engine().cancel(outcome_); }

  bool has_ended() const { return wait(0); }
  bool wait(uint32_t milliseconds) const { return engine().wait(outcome_, milliseconds); }
  bool wait_for_memory(uintptr_t address, uint64_t bytes, uint32_t milliseconds) const {
    return engine().wait_for_memory({reinterpret_cast<std::byte*>(address), bytes}, milliseconds);
  }

 private:
  Engine& engine() const { return engine_->get(); }

  const std::shared_ptr<OwnedEngine> engine_;
  const File file_;
  const bool writes_;
  const py::list owners_;
  Outcome outcome_;
};

inline void bind(py::module_& module) {
  using namespace py::literals;

  py::class_<File>(module, "File")
      .def(py::init<int, int, uint32_t, uint64_t, uint64_t>(), "buffered"_a, "direct"_a,
           "alignment"_a, "device"_a, "inode"_a);

  py::class_<OwnedEngine, std::shared_ptr<OwnedEngine>>(module, "Engine")
      .def(py::init<uint64_t, uint32_t, uint32_t>(), "block_bytes"_a, "threads"_a, "ring_depth"_a);

  py::class_<Job>(module, "Job")
      .def(py::init<std::shared_ptr<OwnedEngine>, const File&, bool, py::list>())
      .def_property_readonly("error", &Job::error)
      .def("submit", &Job::submit)
      .def("lengthen", &Job::lengthen)
      .def("hold", &Job::hold)
      .def("cancel", &Job::cancel, ReleaseGil())
      .def("has_ended", &Job::has_ended)
      .def("wait", &Job::wait, ReleaseGil())
      .def("wait_for_memory", &Job::wait_for_memory, ReleaseGil());
}

}  // namespace opkiln::offload
