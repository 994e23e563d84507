// A stand-in for a GPU runtime's library. It hands every call to Python, by name.
#include <cstdint>

#define EXPORT extern "C" __attribute__((visibility("default")))

using Word = uintptr_t;

extern "C" {
__attribute__((visibility("default"))) Word (*opkiln_mock_handler)(const char*, const Word*);
}

// Every parameter of these functions is an integer or a pointer, and none has more than twelve.
// Words beyond those that the caller passed are junk, which the handler does not look at.
#define FORWARD(name)                                                                              \
  EXPORT Word name(Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, Word i, Word j, \
                   Word k, Word l) {                                                               \
    const Word words[] = {a, b, c, d, e, f, g, h, i, j, k, l};                                     \
    return opkiln_mock_handler(#name, words);                                                      \
  }

#if defined(HIP_MAJOR_VERSION)
FORWARD(hipDeviceGetAttribute)
FORWARD(hipDeviceGetName)
FORWARD(hipDeviceGetPCIBusId)
FORWARD(hipGetDevice)
FORWARD(hipGetDeviceCount)
FORWARD(hipGetDeviceProperties)
FORWARD(hipGetErrorName)
FORWARD(hipGetLastError)
FORWARD(hipInit)
FORWARD(hipModuleGetFunction)
FORWARD(hipModuleLaunchKernel)
FORWARD(hipModuleLoadData)
FORWARD(hipRuntimeGetVersion)
FORWARD(hipSetDevice)
FORWARD(hipStreamIsCapturing)
FORWARD(hipStreamSynchronize)
FORWARD(hipThreadExchangeStreamCaptureMode)
#if HIP_MAJOR_VERSION >= 6
FORWARD(hipGetDevicePropertiesR0600)
#endif
#else
FORWARD(cuCtxGetCurrent)
FORWARD(cuCtxPopCurrent_v2)
FORWARD(cuCtxPushCurrent_v2)
FORWARD(cuDeviceGet)
FORWARD(cuDeviceGetAttribute)
FORWARD(cuDeviceGetCount)
FORWARD(cuDeviceGetName)
FORWARD(cuDeviceGetPCIBusId)
FORWARD(cuDevicePrimaryCtxRetain)
FORWARD(cuDriverGetVersion)
FORWARD(cuFuncSetAttribute)
FORWARD(cuGetErrorName)
FORWARD(cuInit)
FORWARD(cuLaunchKernel)
FORWARD(cuModuleGetFunction)
FORWARD(cuModuleLoadData)
FORWARD(cuStreamIsCapturing)
FORWARD(cuStreamSynchronize)
#if !defined(BEFORE_CUDA_12)
FORWARD(cuTensorMapEncodeTiled)
#endif
FORWARD(cuThreadExchangeStreamCaptureMode)
#endif
