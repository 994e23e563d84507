// A tensor's address and layout.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace opkiln {

struct DType {
  std::string_view name;  // The name that torch gives it.
  uint32_t bytes;
};

// The dtypes that multi-tensor kernels take.
inline constexpr DType kDTypes[] = {{"float32", 4}, {"float16", 2}, {"bfloat16", 2}, {"uint8", 1}};
inline constexpr const DType* kFloat32 = &kDTypes[0];

// `shape` and `strides` may point into the tensor, and are valid until Python code next runs.
struct TensorView {
  static constexpr int64_t kHostMemory = -1;

  char* address;
  int64_t storage_offset;
  int64_t dtype_code;  // A number that only tells dtypes apart.
  const DType* dtype;  // Null unless it is one of kDTypes.
  bool is_lazy;        // Whether the memory holds the negatives or conjugates of the values.
  bool is_meta;
  int64_t device;    // kHostMemory, or else a number that only tells devices apart.
  int32_t gpu = -1;  // The ordinal of an AMD or NVIDIA GPU, if the reader can tell it.
  int64_t rank;
  const int64_t* shape;
  const int64_t* strides;
  std::vector<int64_t> owned_shape, owned_strides;

  uint64_t size() const {
    uint64_t size = 1;
    for (int64_t axis = 0; axis < rank; ++axis) size *= shape[axis];
    return size;
  }

  // For a tensor with no memory, torch gives its storage offset as an address from null.
  bool has_memory(uint32_t element_bytes) const {
    return reinterpret_cast<int64_t>(address) > storage_offset * element_bytes || size() == 0;
  }

  bool is_contiguous() const {
    int64_t covered = 1;
    for (int64_t axis = rank - 1; axis >= 0; covered *= shape[axis--]) {
      if (shape[axis] != 1 && strides[axis] != covered) return size() == 0;
    }
    return true;
  }

  // Returns whether the elements fill one stretch of memory, in any order of the axes.
  bool is_dense() const {
    const auto total = static_cast<int64_t>(size());
    for (int64_t covered = 1; covered < total;) {
      int64_t axis = rank - 1;
      while (axis >= 0 && (shape[axis] == 1 || strides[axis] != covered)) --axis;
      if (axis < 0) return false;
      covered *= shape[axis];
    }
    return true;
  }

  // Returns whether the two have one shape, and each element at the same offset.
  bool has_layout_of(const TensorView& other) const {
    if (rank != other.rank) return false;
    for (int64_t axis = 0; axis < rank; ++axis) {
      if (shape[axis] != other.shape[axis]) return false;
      if (strides[axis] != other.strides[axis] && shape[axis] > 1 && size() != 0) return false;
    }
    return true;
  }
};

}  // namespace opkiln
