// What the HIP and CUDA drivers share: loading code objects, launching kernels, and switching to
// the right device around each call.
#include "kernels/runtime/driver.h"

namespace opkiln {
namespace {

// HIP took these values over from CUDA.
constexpr int kErrorNoDevice = 100;
constexpr int kCaptureModeRelaxed = 2;
constexpr uintptr_t kExtraBuffer = 1;
constexpr uintptr_t kExtraBufferSize = 2;

}  // namespace

template <typename Work>
Status Driver::on_device(int device, Work work) {
  int previous = 0;
  OPKILN_RETURN_IF_FAILED(enter(device, &previous));
  const Status result = work();
  const Status restored = leave(device, previous);
  return result.failed() ? result : restored;
}

// Loading code allocates, which would by default invalidate any graph being captured.
template <typename Work>
Status Driver::ignoring_captures(Work work) {
  int mode = kCaptureModeRelaxed;
  OPKILN_RETURN_IF_FAILED(call(common_.exchange_capture_mode, &mode));
  const Status result = work();
  const Status restored = call(common_.exchange_capture_mode, &mode);
  return result.failed() ? result : restored;
}

Status Driver::resolve_common(const MappedLibrary& library) {
  return library.resolve(common_.init, common_.count_devices, common_.load_module,
                         common_.find_kernel, common_.launch, common_.get_capture_status,
                         common_.exchange_capture_mode, common_.synchronize);
}

const char* Driver::library_path() const {
  return library_holding(reinterpret_cast<const void*>(common_.launch.function));
}

Status Driver::count_devices(int* count) {
  // With no GPU, HIP fails to start with a code that depends on why, but counts all the same.
  const Status started = call(common_.init, 0u);
  const Status counted = call(common_.count_devices, count);
  if (started.code == kErrorNoDevice || counted.code == kErrorNoDevice) {
    *count = 0;
    return {};
  }
  return started.failed() ? started : counted;
}

Status Driver::load_module(int device, const void* image, Module* module) {
  *module = {this, device, nullptr};
  return on_device(device, [&] {
    return ignoring_captures([&] { return call(common_.load_module, &module->handle, image); });
  });
}

// Some HIP releases abort the process here if the current device is not the module's.
Status Driver::find_kernel(const Module& module, const char* name, uint32_t shared_bytes,
                           Kernel* kernel) {
  *kernel = {this, module.device, nullptr};
  return on_device(module.device, [&] {
    return ignoring_captures([&] {
      OPKILN_RETURN_IF_FAILED(call(common_.find_kernel, &kernel->handle, module.handle, name));
      return shared_bytes == 0 ? Status{} : reserve_shared(shared_bytes, kernel);
    });
  });
}

Status Driver::launch(const Kernel& kernel, Stream stream, uint32_t blocks, uint32_t threads,
                      std::span<const std::byte> arguments) {
  // Unlike a list of pointers to arguments, one buffer carries a size that the driver can check.
  size_t size = arguments.size();
  void* extras[] = {reinterpret_cast<void*>(kExtraBuffer), const_cast<std::byte*>(arguments.data()),
                    reinterpret_cast<void*>(kExtraBufferSize), &size,
                    reinterpret_cast<void*>(common_.end_of_launch_extras)};
  return on_device(kernel.device, [&] {
    return call(common_.launch, kernel.handle, blocks, 1u, 1u, threads, 1u, 1u, kernel.shared_bytes,
                stream, /*parameters=*/nullptr, extras);
  });
}

// ptxas aligns such a struct within the constant bank, which leaves a gap before it in the buffer
// of arguments. Only the driver knows that gap, so it gets a list of one pointer instead.
Status Driver::launch_with_tensor_maps(const Kernel& kernel, Stream stream, uint32_t blocks,
                                       uint32_t threads, std::byte* arguments,
                                       std::span<const uint32_t> offsets) {
  return on_device(kernel.device, [&] {
    for (const uint32_t offset : offsets) {
      OPKILN_RETURN_IF_FAILED(encode(reinterpret_cast<TensorMap*>(arguments + offset)));
    }
    void* parameters[] = {arguments};
    return call(common_.launch, kernel.handle, blocks, 1u, 1u, threads, 1u, 1u, kernel.shared_bytes,
                stream, parameters, /*extras=*/nullptr);
  });
}

Status Driver::is_capturing(int device, Stream stream, bool* capturing) {
  int state = 0;
  OPKILN_RETURN_IF_FAILED(
      on_device(device, [&] { return call(common_.get_capture_status, stream, &state); }));
  *capturing = state != 0;
  return {};
}

Status Driver::synchronize(int device, Stream stream) {
  return on_device(device, [&] { return call(common_.synchronize, stream); });
}

Status Driver::ignore_captures() {
  int mode = kCaptureModeRelaxed;
  return call(common_.exchange_capture_mode, &mode);
}

}  // namespace opkiln
