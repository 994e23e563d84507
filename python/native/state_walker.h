// Collects the tensors of a torch optimizer's step. In Python, these loops alone would take longer
// than the GPU needs for the whole update of a model with many small parameters.
#pragma once

#include <pybind11/pybind11.h>

#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "python/native/calls.h"
#include "python/native/tensor_reader.h"

namespace opkiln {

class StateWalker {
 public:
  StateWalker(const TensorReader& reader, py::dict state)
      : reader_(reader), state_(std::move(state)) {}

  // For those `params` that have a gradient, returns the lists [params, grads, state[key]...], or
  // nothing if any of that state is missing.
  //
  // Most of the time goes on cache misses, so the work is split into loops that keep several in
  // flight.
  std::optional<std::vector<py::list>> columns(const py::list& params,
                                               const std::vector<py::str>& keys) {
    std::vector<py::list> columns(2);
    std::vector<py::object> states;
    states.reserve(params.size());
    size_t index = 0;
    for (const py::handle param : params) {
      reader_.prefetch_ahead_of(params, index++, TorchFunctions::kAutograd);
      py::object state = state_of(param);
      const py::object grad = py::getattr(param, grad_name_);
      if (grad.is_none()) continue;
      if (!state || !PyDict_Check(state.ptr())) return std::nullopt;
      columns[0].append(param);
      columns[1].append(grad);
      states.push_back(std::move(state));
    }

    // Taking a reference touches the tensor's memory, so it is left to the last and shortest loop.
    for (size_t key = 0; key < keys.size(); ++key) columns.emplace_back(states.size());
    std::vector<py::handle> values(keys.size() * states.size());
    for (size_t row = 0; row < states.size(); ++row) {
      if (row + kLead < states.size()) prefetch_entries(states[row + kLead]);
      for (size_t key = 0; key < keys.size(); ++key) {
        if (!(values[key * states.size() + row] = find(states[row], keys[key])))
          return std::nullopt;
      }
    }
    auto value = values.begin();
    for (const py::list& column : std::span(columns).subspan(2)) {
      for (size_t row = 0; row < states.size(); ++row) {
        PyList_SET_ITEM(column.ptr(), row, (value++)->inc_ref().ptr());
      }
    }
    return columns;
  }

 private:
  static constexpr size_t kLead = 8;  // Rows between a prefetch and its use.

  static void prefetch_entries(py::handle dict) {
    const auto* table =
        reinterpret_cast<const char*>(reinterpret_cast<PyDictObject*>(dict.ptr())->ma_keys);
    for (int line = 0; line < 3; ++line) __builtin_prefetch(table + 64 * line);
  }

  // Returns null if there is no such key, where a defaultdict's [] would add it.
  static py::handle find(py::handle dict, py::handle key) {
    PyObject* value = PyDict_GetItemWithError(dict.ptr(), key.ptr());
    if (value == nullptr && PyErr_Occurred()) throw py::error_already_set();
    return value;
  }

  // Hashing a tensor runs Python code. But state is nearly always in the order of the parameters,
  // so the entry after the last one found is tried first.
  py::object state_of(py::handle param) {
    Py_ssize_t next = position_;
    PyObject *key, *value;
    if (PyDict_Next(state_.ptr(), &next, &key, &value) && key == param.ptr()) {
      position_ = next;
    } else {
      value = find(state_, param).ptr();
    }
    return py::reinterpret_borrow<py::object>(value);
  }

  const TensorReader& reader_;
  py::dict state_;
  Py_ssize_t position_ = 0;
  // The interpreter's cache of attributes is keyed by the address of the name.
  py::str grad_name_ = interned("grad");
};

}  // namespace opkiln
