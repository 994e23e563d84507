// Reads tensors through torch's C functions or, failing those, through Python.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "python/native/tensor_view.h"
#include "python/native/torch_functions.h"

namespace opkiln {

class TensorReader {
 public:
  // `example` is a plain torch.Tensor. `describe` reads a tensor through Python, which is slower:
  // see python/opkiln/_core/tensor_reader.py.
  TensorReader(py::handle example, py::type parameter_type, py::function describe,
               bool use_c_functions)
      : tensor_type_(py::type::of(example)),
        parameter_type_(std::move(parameter_type)),
        describe_(std::move(describe)) {
    if (use_c_functions) torch_ = TorchFunctions::find(example);
  }

  bool has_c_functions() const { return torch_.has_value(); }

  bool is_tensor(py::handle object) const {
    return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type_.ptr()));
  }

  // Returns whether `object` is a tensor or a parameter, and of no subclass that could watch ops.
  bool has_plain_type(py::handle object) const {
    const py::handle type = py::type::handle_of(object);
    return type.is(tensor_type_) || type.is(parameter_type_);
  }

  // Fills `view`. Returns false unless `object` is a strided tensor with a storage.
  bool inspect(py::handle object, TensorView& view) const {
    return is_tensor(object) && (torch_ ? torch_->read(object, view) : describe(object, view));
  }

  // Also returns false unless the tensor has one of kDTypes, and memory that holds its values.
  bool read(py::handle object, TensorView& view) const {
    return inspect(object, view) && view.dtype != nullptr && !view.is_lazy &&
           view.has_memory(view.dtype->bytes);
  }

  // Prefetches for a loop that has reached tensors[index], and will need `part` of each tensor.
  // That part is three dependent cache misses away: the object, its TensorImpl, and the part. Those
  // misses are most of a step's host time.
  void prefetch_ahead_of(const py::list& tensors, size_t index, TorchFunctions::Part part) const {
    constexpr size_t kLead = 4;  // The rows between the prefetches of one miss and the next.
    if (!torch_ || index + 3 * kLead >= size_t(PyList_GET_SIZE(tensors.ptr()))) return;
    const auto ahead = [&](size_t rows) { return PyList_GET_ITEM(tensors.ptr(), index + rows); };
    __builtin_prefetch(ahead(3 * kLead));
    if (is_tensor(ahead(2 * kLead))) torch_->prefetch_implementation(ahead(2 * kLead), part);
    if (is_tensor(ahead(kLead))) torch_->prefetch_part(ahead(kLead), part);
  }

  // Bumps each tensor's version counter. It needs the C functions, and must run in inference mode.
  // To ask whether each has a version would cost another cache miss.
  void bump_versions(const py::list& tensors) const {
    size_t index = 0;
    for (const py::handle tensor : tensors) {
      prefetch_ahead_of(tensors, index++, TorchFunctions::kVersion);
      if (is_tensor(tensor)) torch_.value().bump_version(tensor);
    }
  }

  // This also needs the C functions, but runs in any mode.
  void bump_version(py::handle tensor) const {
    if (torch_.value().has_version(tensor)) torch_->bump_version(tensor);
  }

 private:
  bool describe(py::handle object, TensorView& view) const {
    using Shape = std::vector<int64_t>;
    using Description =
        std::tuple<uintptr_t, int64_t, std::string, int64_t, Shape, Shape, bool, bool>;
    auto description = describe_(object).cast<std::optional<Description>>();
    if (!description) return false;
    uintptr_t address;
    std::string dtype;
    std::tie(address, view.storage_offset, dtype, view.device, view.owned_shape, view.owned_strides,
             view.is_lazy, view.is_meta) = std::move(*description);
    view.address = reinterpret_cast<char*>(address);
    view.dtype_code = std::hash<std::string>{}(dtype);
    view.dtype = std::ranges::find(kDTypes, dtype, &DType::name);
    if (view.dtype == std::end(kDTypes)) view.dtype = nullptr;
    view.rank = view.owned_shape.size();
    view.shape = view.owned_shape.data();
    view.strides = view.owned_strides.data();
    return true;
  }

  py::type tensor_type_, parameter_type_;
  py::function describe_;
  std::optional<TorchFunctions> torch_;
};

}  // namespace opkiln
