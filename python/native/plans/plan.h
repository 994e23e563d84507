// Runs a plan: the allocations, torch calls and launches that python/opkiln/_core/plan.py lists.
#pragma once

#include <pybind11/pybind11.h>

#include <cstring>
#include <string>
#include <variant>
#include <vector>

#include "kernels/runtime/queue.h"
#include "python/native/driver_error.h"
#include "python/native/plans/arithmetic.h"
#include "python/native/plans/signature.h"

namespace opkiln::plans {

// The state of one run is its Signature: the numbers become the registers, and the tensors are the
// first slots.
using Frame = Signature;

struct Register {
  uint32_t index;
  bool is_float;  // Whether it holds the bits of a double.
};

struct Slot {
  uint32_t index;
};

// A Python object in which each Register and Slot stands for its content.
class Value {
 public:
  explicit Value(py::handle pattern) : object_(py::reinterpret_borrow<py::object>(pattern)) {
    if (py::isinstance<Register>(pattern)) {
      const auto [index, is_float] = pattern.cast<Register>();
      kind_ = is_float ? kFloat : kRegister, index_ = index;
    } else if (py::isinstance<Slot>(pattern)) {
      kind_ = kSlot, index_ = pattern.cast<Slot>().index;
    } else if (PyTuple_Check(pattern.ptr()) || PyList_Check(pattern.ptr())) {
      for (const py::handle item : pattern) items_.emplace_back(item);
      const auto is_constant = [](const Value& item) { return item.kind_ == kConstant; };
      // A caller may change a list, so each call gets its own.
      if (PyList_Check(pattern.ptr()) || !std::ranges::all_of(items_, is_constant)) {
        kind_ = kSequence;
      }
      const auto is_number = [](const Value& item) { return item.kind_ <= kRegister; };
      is_of_numbers_ = PyTuple_CheckExact(pattern.ptr()) && std::ranges::all_of(items_, is_number);
    }
  }

  py::object in(const Frame& frame) const {
    if (kind_ == kConstant) return object_;
    if (kind_ == kSlot) return frame.tensors[index_];
    if (kind_ == kRegister) return checked(PyLong_FromLongLong(frame.numbers[index_]));
    if (kind_ == kFloat) return checked(PyFloat_FromDouble(as_double(frame.numbers[index_])));
    if (last_ && is_last_right(frame)) return last_;
    const py::tuple items(items_.size());
    for (size_t i = 0; i < items_.size(); ++i) {
      PyTuple_SET_ITEM(items.ptr(), i, items_[i].in(frame).release().ptr());
    }
    if (is_of_numbers_) last_ = items;
    if (PyTuple_CheckExact(object_.ptr())) return items;
    return PyList_Check(object_.ptr()) ? py::list(items) : py::type::of(object_)(*items);
  }

 private:
  bool is_last_right(const Frame& frame) const {
    for (size_t i = 0; i < items_.size(); ++i) {
      if (items_[i].kind_ == kConstant) continue;
      const int64_t was = PyLong_AsLongLong(PyTuple_GET_ITEM(last_.ptr(), i));
      if (was != frame.numbers[items_[i].index_]) return false;
    }
    return true;
  }

  enum { kConstant, kRegister, kFloat, kSlot, kSequence } kind_ = kConstant;
  py::object object_;
  uint32_t index_ = 0;
  std::vector<Value> items_;
  bool is_of_numbers_ = false;
  mutable py::object last_;  // A shape is seldom new, so its tuple is kept for the next call.
};

// Calls a Python function. An allocation is such a call, so torch owns every tensor.
struct Call {
  py::object function;
  Value arguments;     // A tuple, which ends with the values of the keywords.
  py::tuple keywords;  // Their names.
  uint32_t result;     // A slot.

  void run(const Environment& /*environment*/, Frame& frame) const {
    const py::object values = arguments.in(frame);
    const size_t positional = PyTuple_GET_SIZE(values.ptr()) - keywords.size();
    frame.tensors[result] = checked(
        keywords.empty() ? PyObject_Call(function.ptr(), values.ptr(), nullptr)
                         : PyObject_Vectorcall(function.ptr(), PySequence_Fast_ITEMS(values.ptr()),
                                               positional, keywords.ptr()));
  }
};

// Kernels trust the layout of what a torch function has returned, but a mode of torch's or a patch
// may have changed that. `repair` replaces the tensor in its slot, or raises.
struct Conform {
  Call repair;
  std::string dtype;
  uint32_t size;  // A register.

  void run(const Environment& environment, Frame& frame) const {
    TensorView view;
    const py::handle tensor = frame.tensors[repair.result];
    const bool is_right = environment.reader.has_plain_type(tensor) &&
                          environment.reader.read(tensor, view) && view.dtype->name == dtype &&
                          view.device == frame.device && view.is_contiguous() &&
                          int64_t(view.size()) == frame.numbers[size] &&
                          reinterpret_cast<uintptr_t>(view.address) % 16 == 0;
    if (!is_right) repair.run(environment, frame);
  }
};

struct Launch {
  static constexpr size_t kMostBytes = 4096;

  // A field that differs between calls. It gets a register, plus the address of a slot's tensor.
  struct Patch {
    uint32_t offset, bytes, value;
    std::optional<uint32_t> slot;
  };

  Kernel kernel;
  uint32_t blocks, threads;  // Registers.
  std::string arguments;     // The struct, with its constant fields filled in.
  std::vector<Patch> patches;
  std::vector<uint32_t> tensor_maps;  // The offsets of the struct's fields of that type.

  void run(const Environment& environment, const Frame& frame) const {
    alignas(64) std::byte bytes[kMostBytes];
    std::memcpy(bytes, arguments.data(), arguments.size());
    TensorView view;
    for (const Patch& patch : patches) {
      int64_t value = frame.numbers[patch.value];
      if (patch.slot) {
        // Under a mode of torch's, such as that of fake tensors, an allocation may give anything.
        if (!environment.reader.inspect(frame.tensors[*patch.slot], view) || !view.has_memory(1)) {
          throw std::runtime_error("A kernel cannot write to a tensor that has no memory.");
        }
        value += reinterpret_cast<int64_t>(view.address);
      }
      std::memcpy(bytes + patch.offset, &value, patch.bytes);
    }
    const Queue queue = kernel.driver != nullptr
                            ? Queue::of_stream(frame.stream)
                            : Queue::of_cpu(call(environment.count_threads).cast<uint32_t>());
    // A driver may block on a full queue, and on the CPU a launch lasts as long as its work.
    const py::gil_scoped_release released;
    const uint32_t grid = frame.numbers[blocks], block = frame.numbers[threads];
    check(tensor_maps.empty() ? queue.launch(kernel, grid, block, {bytes, arguments.size()})
                              : kernel.driver->launch_with_tensor_maps(kernel, frame.stream, grid,
                                                                       block, bytes, tensor_maps));
  }
};

// Drops a tensor that no later step needs, so that torch can reuse its memory.
struct Free {
  uint32_t slot;

  void run(const Environment& /*environment*/, Frame& frame) const { frame.tensors[slot] = {}; }
};

struct BumpVersion {
  uint32_t slot;

  void run(const Environment& environment, const Frame& frame) const {
    environment.reader.bump_version(frame.tensors[slot]);
  }
};

struct Plan {
  using Step = std::variant<Call, Conform, Launch, Free, BumpVersion>;

  Arithmetic arithmetic;
  uint32_t slots;
  std::vector<Step> steps;
  Value result;
  bool calls_torch;                    // Whether it has steps that autograd would record.
  std::optional<int64_t> current_gpu;  // The one that must be current, if the plan depends on that.
  bool defers;  // Whether it is only the guards of calls that Python must make itself.

  // Returns whether every guard holds, and if so gives the frame its own copy of the registers.
  bool suits(const Environment& environment, Frame& frame) {
    if (current_gpu && PyLong_AsLongLong(call(environment.current_gpu).ptr()) != *current_gpu) {
      return false;
    }
    if (!arithmetic.update(frame.numbers, frame.addresses)) return false;
    frame.numbers.assign(arithmetic.registers().begin(), arithmetic.registers().end());
    return true;
  }

  py::object run(const Environment& environment, Frame& frame) const {
    frame.tensors.resize(slots);
    if (!calls_torch || !is_true(environment.is_grad_enabled)) return run_steps(environment, frame);
    environment.set_grad_enabled(false);
    try {
      py::object returned = run_steps(environment, frame);
      environment.set_grad_enabled(true);
      return returned;
    } catch (const std::exception&) {
      environment.set_grad_enabled(true);
      throw;
    }
  }

 private:
  py::object run_steps(const Environment& environment, Frame& frame) const {
    for (const Step& step : steps) {
      std::visit([&](const auto& each) { each.run(environment, frame); }, step);
    }
    return result.in(frame);
  }
};

}  // namespace opkiln::plans
