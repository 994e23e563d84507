// Reads what a plan may depend on from a call's arguments.
//
// The signature has two parts. The key holds what a plan is made for: dtypes, ranks, devices, and
// options other than numbers. The numbers are what a plan computes with at each call: sizes,
// strides and numeric options, and apart from those, addresses. python/opkiln/_core/planning.py
// reads them in the same order.
#pragma once

#include <pybind11/pybind11.h>

#include <bit>
#include <cstdint>
#include <memory_resource>
#include <span>
#include <string>
#include <vector>

#include "python/native/calls.h"
#include "python/native/tensor_reader.h"

namespace opkiln::plans {

using Arguments = std::span<PyObject* const>;

inline py::object call(py::handle function, Arguments arguments = {}) {
  return checked(PyObject_Vectorcall(function.ptr(), arguments.data(), arguments.size(), nullptr));
}

inline bool is_true(py::handle function) { return call(function).ptr() == Py_True; }

// The parts of torch and of opkiln's Python that a call needs.
struct Environment {
  const TensorReader& reader;
  py::object placement_module;             // The mock device replaces its `placement`, at any time.
  py::object current_gpu, current_stream;  // From that module too.
  py::object dtype_type, is_grad_enabled, set_grad_enabled, count_threads;
  const py::str placement_name = interned("placement");
};

class Signature {
  // Most calls fit in this, and so leave the heap alone.
  std::byte buffer_[6144];
  std::pmr::monotonic_buffer_resource memory_{buffer_, sizeof(buffer_)};

 public:
  // With `only_plain`, a tensor of a subclass is left unread. To read a fake one would tie a traced
  // graph to its sizes.
  Signature(const Environment& environment, Arguments arguments, bool only_plain)
      : environment_(environment), only_plain_(only_plain) {
    key.reserve(512);
    numbers.reserve(512);
    addresses.reserve(32);
    tensors.reserve(32);
    for (PyObject* argument : arguments) add(argument, 0);
  }

  // Finds the stream. The key already tells real GPUs apart. The mock device's tensors are in host
  // memory, so for those it gets what `placement` says of each.
  void place() {
    if (gpu_ >= 0) {
      const py::int_ ordinal(gpu_);
      PyObject* const argument = ordinal.ptr();
      stream = PyLong_AsVoidPtr(call(environment_.current_stream, {&argument, 1}).ptr());
      return;
    }
    const py::object placement = environment_.placement_module.attr(environment_.placement_name);
    for (const py::object& each : tensors) {
      PyObject* const tensor = each.ptr();
      const py::object place = call(placement, {&tensor, 1});
      add_word(place.is_none() ? -1 : PyLong_AsLongLong(PyTuple_GET_ITEM(place.ptr(), 1)));
      if (!place.is_none()) stream = PyLong_AsVoidPtr(PyTuple_GET_ITEM(place.ptr(), 2));
    }
  }

  // Returns the tensors and numbers that were read, and the objects that the key
  // names by their addresses.
  py::list objects_read(Arguments arguments) {
    Signature again(environment_, {}, only_plain_);
    const py::list objects = again.objects_.emplace();
    for (PyObject* argument : arguments) again.add(argument, 0);
    return objects;
  }

  std::pmr::string key{&memory_};
  std::pmr::vector<int64_t> numbers{&memory_}, addresses{&memory_};
  std::pmr::vector<py::object> tensors{&memory_};
  void* stream = nullptr;
  bool is_complete = true;  // Whether the key tells every argument apart from any other.
  int64_t device = 0;       // The first tensor's.

 private:
  enum Kind : char { kTensor, kInteger, kFloat, kText, kSequence, kItself };
  static constexpr int kMostDepth = 8;

  void add_word(auto word) { key.append(reinterpret_cast<const char*>(&word), sizeof(word)); }

  void note(py::handle object) {
    if (objects_) objects_->append(object);
  }

  void add(PyObject* object, int depth) {
    if (object == Py_None || PyBool_Check(object)) {
      add_itself(object);
    } else if (environment_.reader.is_tensor(object)) {
      add_tensor(object);
    } else if (PyFloat_Check(object)) {
      add_float(object);
    } else if (PyTuple_Check(object) || PyList_Check(object)) {
      add_sequence(object, depth);
    } else if (PyUnicode_Check(object)) {
      add_text(object);
    } else if (PyIndex_Check(object)) {
      add_integer(object);
    } else if (py::type::handle_of(object).is(environment_.dtype_type)) {
      add_itself(object);
    } else if (std::string_view(Py_TYPE(object)->tp_name).starts_with("numpy.float")) {
      add_float(object);
    } else {
      is_complete = false;
    }
  }

  void add_itself(PyObject* object) {
    key += kItself;
    add_word(object);
  }

  void add_tensor(PyObject* object) {
    const TensorReader& reader = environment_.reader;
    if ((only_plain_ && !reader.has_plain_type(object)) || !reader.inspect(object, view_)) {
      is_complete = false;
      return;
    }
    const bool is_contiguous = view_.is_contiguous();
    key += kTensor;
    add_word(std::array{view_.dtype_code, view_.device,
                        view_.rank << 2 | is_contiguous << 1 | view_.is_lazy});
    addresses.push_back(reinterpret_cast<int64_t>(view_.address));
    for (const int64_t each :
         {view_.rank, int64_t{is_contiguous}, int64_t{view_.is_lazy}, view_.storage_offset}) {
      numbers.push_back(each);
    }
    for (int64_t axis = 0; axis < view_.rank; ++axis) numbers.push_back(view_.shape[axis]);
    for (int64_t axis = 0; axis < view_.rank; ++axis) numbers.push_back(view_.strides[axis]);
    if (tensors.empty()) gpu_ = view_.gpu, device = view_.device;
    tensors.push_back(py::reinterpret_borrow<py::object>(object));
    note(object);
  }

  void add_sequence(PyObject* object, int depth) {
    if (depth == kMostDepth) throw py::value_error("An argument is nested too deeply.");
    key += kSequence;
    add_word(Py_TYPE(object));
    add_word(PySequence_Fast_GET_SIZE(object));
    note(py::type::handle_of(object));
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(object); ++i) {
      add(PySequence_Fast_GET_ITEM(object, i), depth + 1);
    }
  }

  void add_text(PyObject* object) {
    Py_ssize_t size;
    const char* text = PyUnicode_AsUTF8AndSize(object, &size);
    if (text == nullptr) return give_up();
    key += kText;
    add_word(size);
    key.append(text, size);
  }

  void add_integer(PyObject* object) {
    // torch's symbolic integers have `__index__` too, but would tie a graph to the value.
    const std::string_view type = Py_TYPE(object)->tp_name;
    if (!PyLong_Check(object) && !type.starts_with("numpy.")) return give_up();
    const int64_t value = PyLong_AsLongLong(object);
    if (value == -1 && PyErr_Occurred()) return give_up();
    key += kInteger;
    numbers.push_back(value);
    note(object);
  }

  void add_float(PyObject* object) {
    key += kFloat;
    numbers.push_back(std::bit_cast<int64_t>(PyFloat_AsDouble(object)));
    note(object);
  }

  void give_up() {
    PyErr_Clear();
    is_complete = false;
  }

  const Environment& environment_;
  const bool only_plain_;
  TensorView view_;
  int32_t gpu_ = -1;  // The first tensor's.
  std::optional<py::list> objects_;
};

}  // namespace opkiln::plans
