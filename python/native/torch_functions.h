// A few of torch's own functions, looked up in the process and never linked.
//
// A step reads five tensors for each parameter. Through Python attributes, or even through DLPack,
// that takes longer than a small parameter's update takes on the GPU. Most are plain getters, from
// the C interface that torch keeps stable for compiled models. Where a release lacks one that is
// needed, TensorReader does without them all.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>

#include "kernels/runtime/mapped_library.h"
#include "python/native/tensor_view.h"

namespace opkiln {

namespace py = pybind11;

class TorchFunctions {
 public:
  // `example` is any torch.Tensor.
  static std::optional<TorchFunctions> find(py::handle example) {
    TorchFunctions torch;
    const MappedLibrary library("libtorch_cpu");
    if (!library.found() || !torch.resolve(library) || !torch.find_handle(example)) return {};
    const auto storage = example.attr("untyped_storage")().attr("_cdata").cast<uintptr_t>();
    torch.sees_storage_ = uintptr_t(torch.implementation_of(example)[kStorage]) == storage;
    return torch;
  }

  // `object` is a torch.Tensor. Returns false unless it is strided and has a storage.
  bool read(py::handle object, TensorView& view) const {
    const Handle tensor = handle_of(object);
    int32_t layout = strided_, dtype, device_type, device_index;
    void* address;
    // Without this, a getter would fail below, and torch would log that it did.
    if (sees_storage_ && implementation_of(object)[kStorage] == nullptr) return false;
    if (get_layout_.function != nullptr) get_layout_.function(tensor, &layout);  // Not in 2.4.
    if (layout != strided_ || get_dtype_.function(tensor, &dtype) ||
        get_device_type_.function(tensor, &device_type) ||
        get_device_index_.function(tensor, &device_index) ||
        get_rank_.function(tensor, &view.rank) || get_shape_.function(tensor, &view.shape) ||
        get_strides_.function(tensor, &view.strides) ||
        get_offset_.function(tensor, &view.storage_offset) ||
        get_address_.function(tensor, &address)) {
      return false;
    }
    const size_t index = std::ranges::find(dtypes_, dtype) - dtypes_;
    view.dtype_code = dtype;
    view.dtype = index < std::size(kDTypes) ? &kDTypes[index] : nullptr;
    view.is_lazy = is_neg_(tensor) || (view.dtype == nullptr && is_conj_(tensor));
    view.is_meta = device_type == kMeta;
    view.gpu = device_type == kCuda ? device_index : -1;
    view.address = static_cast<char*>(address);
    view.device = device_type == cpu_ ? TensorView::kHostMemory
                                      : int64_t{device_type} << 32 | uint32_t(device_index);
    return true;
  }

  // A tensor that was made in inference mode has no version.
  bool has_version(py::handle object) const { return !is_inference_(handle_of(object)); }

  // Outside inference mode, torch throws for a tensor that has no version.
  void bump_version(py::handle object) const { bump_version_(handle_of(object)); }

  // The words of a TensorImpl that point to its other parts, as of torch 2.13. `find` checks the
  // first. The others are only hints to the cache, so a release that moves them costs some speed.
  enum Part { kStorage = 2, kAutograd = 3, kVersion = 5 };

  void prefetch_implementation(py::handle object, Part part) const {
    const char* const* words = implementation_of(object);
    const int lines = part == kStorage ? 4 : 2;  // Shape and dtype are at a TensorImpl's far end.
    for (int line = 0; line < lines; ++line) __builtin_prefetch(words + 8 * line);
  }

  void prefetch_part(py::handle object, Part part) const {
    const char* address = implementation_of(object)[part];
    __builtin_prefetch(address);
    __builtin_prefetch(address + 64);
  }

 private:
  using Handle = const void*;  // Points to an at::Tensor.
  using Predicate = bool (*)(Handle);
  static constexpr int32_t kCuda = 1, kMeta = 9;  // c10::DeviceType. ROCm's GPUs are kCuda too.

  Handle handle_of(py::handle object) const {
    return reinterpret_cast<const char*>(object.ptr()) + handle_offset_;
  }

  const char* const* implementation_of(py::handle object) const {
    return *static_cast<const char* const* const*>(handle_of(object));
  }

  // A Python tensor holds an at::Tensor, which is one pointer: the one that `_cdata` shows.
  bool find_handle(py::handle example) {
    const auto pointer = py::getattr(example, "_cdata", py::int_(1)).cast<uintptr_t>();
    const size_t object_bytes = Py_TYPE(example.ptr())->tp_basicsize;
    for (; handle_offset_ < object_bytes; handle_offset_ += sizeof(pointer)) {
      if (*static_cast<const uintptr_t*>(handle_of(example)) == pointer) return true;
    }
    return false;
  }

  bool resolve(const MappedLibrary& library) {
    const auto constant = [&](const std::string& name, int32_t& value) {
      Entry<> entry{name.c_str()};
      if (library.resolve(entry).failed()) return false;
      value = entry.function();
      return true;
    };
    for (size_t i = 0; i < std::size(kDTypes); ++i) {
      if (!constant("aoti_torch_dtype_" + std::string(kDTypes[i].name), dtypes_[i])) return false;
    }
    // These take a `const at::Tensor&`. They are not in the stable interface, but each symbol
    // spells out its parameter, so a changed one would not be found.
    bump_version_ = reinterpret_cast<void (*)(Handle)>(
        library.symbol("_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE"));
    const auto predicate = [&](const std::string& name, Predicate& function) {
      const std::string symbol = "_ZN2at25compositeimplicitautograd" + std::to_string(name.size()) +
                                 name + "ERKNS_6TensorE";
      return (function = reinterpret_cast<Predicate>(library.symbol(symbol.c_str()))) != nullptr;
    };
    static_cast<void>(library.resolve(get_layout_));
    const Status getters =
        library.resolve(get_dtype_, get_device_type_, get_device_index_, get_rank_, get_shape_,
                        get_strides_, get_offset_, get_address_);
    return bump_version_ != nullptr && !getters.failed() && predicate("is_neg", is_neg_) &&
           predicate("is_conj", is_conj_) && predicate("is_inference", is_inference_) &&
           constant("aoti_torch_layout_strided", strided_) &&
           constant("aoti_torch_device_type_cpu", cpu_);
  }

  Entry<Handle, int32_t*> get_layout_{"aoti_torch_get_layout"};
  Entry<Handle, int32_t*> get_dtype_{"aoti_torch_get_dtype"};
  Entry<Handle, int32_t*> get_device_type_{"aoti_torch_get_device_type"};
  Entry<Handle, int32_t*> get_device_index_{"aoti_torch_get_device_index"};
  Entry<Handle, int64_t*> get_rank_{"aoti_torch_get_dim"};
  Entry<Handle, const int64_t**> get_shape_{"aoti_torch_get_sizes"};
  Entry<Handle, const int64_t**> get_strides_{"aoti_torch_get_strides"};
  Entry<Handle, int64_t*> get_offset_{"aoti_torch_get_storage_offset"};
  Entry<Handle, void**> get_address_{"aoti_torch_get_data_ptr"};
  void (*bump_version_)(Handle) = nullptr;
  Predicate is_neg_ = nullptr, is_conj_ = nullptr, is_inference_ = nullptr;

  int32_t dtypes_[std::size(kDTypes)] = {};
  int32_t strided_ = 0, cpu_ = 0;
  size_t handle_offset_ = sizeof(PyObject);
  bool sees_storage_ = false;
};

}  // namespace opkiln
