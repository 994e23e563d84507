// HIP and the CUDA driver behind one interface. Any thread may call it, whatever its current
// device, and finds that device current again afterwards.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/runtime/mapped_library.h"
#include "kernels/runtime/status.h"

namespace opkiln {

class Driver;
struct TensorMap;

using Stream = void*;

struct Module {
  Driver* driver;
  int device;
  void* handle;
};

struct Kernel {
  Driver* driver;
  int device;
  void* handle;
  uint32_t shared_bytes = 0;  // The dynamic shared memory that each launch asks for.
};

// A name such as `gfx90a:sramecc+:xnack-` or `sm_90`.
using ArchitectureName = std::array<char, 256>;

class OPKILN_EXPORT Driver {
 public:
  virtual ~Driver() = default;

  const char* library_path() const;
  Status count_devices(int* count);
  virtual Status get_architecture(int device, ArchitectureName* name) = 0;
  // Counts NVIDIA's streaming multiprocessors (SMs), or AMD's compute units (CUs).
  virtual Status count_processors(int device, int* count) = 0;

  // The runtime takes the image's length on trust and keeps pointing into it, so the caller
  // verifies it first and never frees it.
  Status load_module(int device, const void* image, Module* module);
  // `shared_bytes` is the size of the kernel's dynamic_shared(), if it has one.
  Status find_kernel(const Module& module, const char* name, uint32_t shared_bytes, Kernel* kernel);
  Status launch(const Kernel& kernel, Stream stream, uint32_t blocks, uint32_t threads,
                std::span<const std::byte> arguments);
  // This is for a struct that has a TensorMap at each of the offsets, and is aligned as they are.
  // It encodes them in place, but for those that have no box, which the kernel must not use.
  Status launch_with_tensor_maps(const Kernel& kernel, Stream stream, uint32_t blocks,
                                 uint32_t threads, std::byte* arguments,
                                 std::span<const uint32_t> offsets);

  Status is_capturing(int device, Stream stream, bool* capturing);
  Status synchronize(int device, Stream stream);
  // From now on the calling thread may allocate and wait while another one captures a graph.
  Status ignore_captures();

 protected:
  // The functions that HIP and CUDA both have, under different names.
  struct Common {
    Entry<unsigned> init;
    Entry<int*> count_devices;
    Entry<void**, const void*> load_module;
    Entry<void**, void*, const char*> find_kernel;
    Entry<void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Stream,
          void**, void**>
        launch;
    Entry<Stream, int*> get_capture_status;
    Entry<int*> exchange_capture_mode;
    Entry<Stream> synchronize;
    uintptr_t end_of_launch_extras;
  };

  explicit Driver(const Common& common) : common_(common) {}

  Status resolve_common(const MappedLibrary& library);

  template <typename... Parameters, typename... Arguments>
  Status call(const Entry<Parameters...>& entry, Arguments... arguments) {
    const int code = entry.function(arguments...);
    return code == 0 ? Status{} : Status{entry.name, take_error(code), code};
  }

 private:
  // Returns the error's name, and leaves no trace of it for torch to find.
  virtual const char* take_error(int code) = 0;
  // Has the kernel's launches ask for shared memory, unless its code declares that already.
  virtual Status reserve_shared(uint32_t /*bytes*/, Kernel* /*kernel*/) { return {}; }
  virtual Status encode(TensorMap* /*map*/) { return {"a tensor map", "only CUDA has those"}; }
  // `previous` is whatever leave() needs to undo enter().
  virtual Status enter(int device, int* previous) = 0;
  virtual Status leave(int device, int previous) = 0;

  template <typename Work>
  Status on_device(int device, Work work);
  template <typename Work>
  Status ignoring_captures(Work work);

  Common common_;
};

// Each returns a new driver over the library that torch has already mapped. It is never freed.
OPKILN_EXPORT Status open_hip(Driver** driver);
OPKILN_EXPORT Status open_cuda(Driver** driver);

}  // namespace opkiln
