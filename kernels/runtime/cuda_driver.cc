// The Driver for NVIDIA GPUs, over the CUDA driver API in the libcuda that torch has loaded.
#include <atomic>
#include <cstdio>
#include <memory>

#include "kernels/portable/warpgroup/tensor_map.h"
#include "kernels/runtime/driver.h"

namespace opkiln {
namespace {

constexpr int kAttributeProcessorCount = 16;
constexpr int kAttributeCapabilityMajor = 75;
constexpr int kAttributeCapabilityMinor = 76;
constexpr int kFunctionAttributeDynamicShared = 8;

constexpr int kTypeUint16 = 1;
constexpr int kInterleaveNone = 0;
constexpr int kSwizzle64Bytes = 2, kSwizzle128Bytes = 3;
constexpr int kPromote128Bytes = 2;
constexpr int kFillWithZeros = 0;

class CudaDriver final : public Driver {
 public:
  CudaDriver()
      : Driver({
            .init = {"cuInit"},
            .count_devices = {"cuDeviceGetCount"},
            .load_module = {"cuModuleLoadData"},
            .find_kernel = {"cuModuleGetFunction"},
            .launch = {"cuLaunchKernel"},
            .get_capture_status = {"cuStreamIsCapturing"},
            .exchange_capture_mode = {"cuThreadExchangeStreamCaptureMode"},
            .synchronize = {"cuStreamSynchronize"},
            .end_of_launch_extras = 0,
        }) {}

  Status resolve(const MappedLibrary& library) {
    OPKILN_RETURN_IF_FAILED(resolve_common(library));
    // It came with CUDA 12. An older driver still serves every kernel that has no tensor map.
    can_encode_ = library.resolve(encode_tiled_);
    return library.resolve(get_error_name_, get_device_, get_attribute_, set_function_attribute_,
                           retain_context_, get_context_, push_context_, pop_context_);
  }

  Status get_architecture(int device, ArchitectureName* name) override {
    int handle = 0, major = 0, minor = 0;
    OPKILN_RETURN_IF_FAILED(call(get_device_, &handle, device));
    OPKILN_RETURN_IF_FAILED(call(get_attribute_, &major, kAttributeCapabilityMajor, handle));
    OPKILN_RETURN_IF_FAILED(call(get_attribute_, &minor, kAttributeCapabilityMinor, handle));
    std::snprintf(name->data(), name->size(), "sm_%d%d", major, minor);
    return {};
  }

  Status count_processors(int device, int* count) override {
    int handle = 0;
    OPKILN_RETURN_IF_FAILED(call(get_device_, &handle, device));
    return call(get_attribute_, count, kAttributeProcessorCount, handle);
  }

 private:
  const char* take_error(int code) override {
    const char* name = nullptr;
    get_error_name_.function(code, &name);
    return name != nullptr ? name : "a CUDA error";
  }

  // A launch may ask for more than 48 KiB only if its kernel has been allowed to.
  Status reserve_shared(uint32_t bytes, Kernel* kernel) override {
    kernel->shared_bytes = bytes;
    return call(set_function_attribute_, kernel->handle, kFunctionAttributeDynamicShared,
                static_cast<int>(bytes));
  }

  Status encode(TensorMap* map) override {
    if (map->box_rows == 0) return {};
    OPKILN_RETURN_IF_FAILED(can_encode_);
    const uint64_t sizes[] = {map->columns, map->rows.size, map->third.size, map->fourth.size,
                              map->fifth.size};
    const uint64_t strides_in_bytes[] = {2 * map->rows.stride, 2 * map->third.stride,
                                         2 * map->fourth.stride, 2 * map->fifth.stride};
    const uint32_t box[] = {map->box_columns, map->box_rows, 1, 1, 1};
    static constexpr uint32_t kSteps[] = {1, 1, 1, 1, 1};
    return call(encode_tiled_, map, kTypeUint16, /*rank=*/5u, map->address, sizes, strides_in_bytes,
                box, kSteps, kInterleaveNone, box[0] == 32 ? kSwizzle64Bytes : kSwizzle128Bytes,
                kPromote128Bytes, kFillWithZeros);
  }

  // torch works in each device's primary context, but a thread has it only after calling into the
  // CUDA runtime, which autograd's threads and the user's may never have done.
  Status enter(int device, int* has_pushed) override {
    if (size_t(device) >= primary_contexts_.size()) return {"a GPU", "its number is out of range"};
    void *context = primary_contexts_[device], *current = nullptr;
    if (context == nullptr) {  // Threads that race here retain the same context.
      int handle = 0;
      OPKILN_RETURN_IF_FAILED(call(get_device_, &handle, device));
      OPKILN_RETURN_IF_FAILED(call(retain_context_, &context, handle));
      primary_contexts_[device] = context;
    }
    OPKILN_RETURN_IF_FAILED(call(get_context_, &current));
    *has_pushed = current != context;
    return *has_pushed ? call(push_context_, context) : Status{};
  }

  Status leave(int /*device*/, int has_pushed) override {
    void* context = nullptr;
    return has_pushed ? call(pop_context_, &context) : Status{};
  }

  Entry<int, const char**> get_error_name_{"cuGetErrorName"};
  Entry<int*, int> get_device_{"cuDeviceGet"};
  Entry<int*, int, int> get_attribute_{"cuDeviceGetAttribute"};
  Entry<void*, int, int> set_function_attribute_{"cuFuncSetAttribute"};
  Entry<void**, int> retain_context_{"cuDevicePrimaryCtxRetain"};
  Entry<void**> get_context_{"cuCtxGetCurrent"};
  Entry<void*> push_context_{"cuCtxPushCurrent_v2"};
  Entry<void**> pop_context_{"cuCtxPopCurrent_v2"};
  Entry<TensorMap*, int, uint32_t, const void*, const uint64_t*, const uint64_t*, const uint32_t*,
        const uint32_t*, int, int, int, int>
      encode_tiled_{"cuTensorMapEncodeTiled"};
  Status can_encode_;

  std::array<std::atomic<void*>, 256> primary_contexts_{};
};

}  // namespace

Status open_cuda(Driver** driver) {
  const MappedLibrary library("libcuda.so");
  if (!library.found()) return {"libcuda", "not loaded; put a tensor on the GPU first"};

  auto cuda = std::make_unique<CudaDriver>();
  OPKILN_RETURN_IF_FAILED(cuda->resolve(library));
  *driver = cuda.release();
  return {};
}

}  // namespace opkiln
