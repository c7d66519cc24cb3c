#pragma once

// The CUDA driver, loaded at run time, so that the library loads where there is none.

#include <cuda.h>

#include <string>

namespace flexattn::cuda {

// clang-format off
#define FLEXATTN_DRIVER_FUNCTIONS(X) \
  X(cuInit) X(cuDriverGetVersion) X(cuGetErrorName) X(cuGetErrorString) \
  X(cuDeviceGet) X(cuDeviceGetCount) X(cuDeviceGetName) X(cuDeviceGetAttribute) \
  X(cuDeviceTotalMem) X(cuDevicePrimaryCtxRetain) \
  X(cuCtxGetCurrent) X(cuCtxSetCurrent) X(cuCtxGetDevice) X(cuCtxGetId) \
  X(cuMemAlloc) X(cuMemFree) X(cuMemGetInfo) X(cuMemPoolCreate) X(cuMemPoolSetAttribute) \
  X(cuMemAllocFromPoolAsync) X(cuMemFreeAsync) X(cuMemHostAlloc) \
  X(cuMemcpyHtoDAsync) X(cuMemcpyDtoHAsync) X(cuMemcpyDtoDAsync) \
  X(cuMemsetD8Async) X(cuMemsetD32Async) \
  X(cuModuleLoadData) X(cuModuleUnload) X(cuModuleGetFunction) \
  X(cuFuncSetAttribute) X(cuFuncGetAttribute) X(cuOccupancyMaxActiveBlocksPerMultiprocessor) \
  X(cuLaunchKernelEx) X(cuTensorMapEncodeTiled) \
  X(cuStreamCreate) X(cuStreamDestroy) X(cuStreamSynchronize) X(cuStreamWaitEvent) \
  X(cuStreamIsCapturing) X(cuStreamBeginCapture) X(cuStreamEndCapture) \
  X(cuThreadExchangeStreamCaptureMode) X(cuEventCreate) X(cuEventRecord) \
  X(cuGraphInstantiateWithFlags) X(cuGraphLaunch) X(cuGraphExecDestroy) X(cuGraphDestroy)
// clang-format on

// A function that the installed driver lacks returns CUDA_ERROR_NOT_SUPPORTED.
struct Driver {
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a member's name.
#define FLEXATTN_MEMBER(function) decltype(&::function) function = nullptr;
  FLEXATTN_DRIVER_FUNCTIONS(FLEXATTN_MEMBER)
#undef FLEXATTN_MEMBER

  int version = 0;  // 1000 * major + 10 * minor.
  int devices = 0;
};

// Why there is no driver with a GPU, or an empty string. The first call loads it. A child that is
// forked after that has none.
const std::string& driver_failure();

// Throws unsupported, with that reason, if there is none.
const Driver& driver();

// Throws out_of_memory or device_failure, naming `call`, unless `result` is success.
void check(CUresult result, const char* call);

// FLEXATTN_CUDA(cuMemsetD32Async, address, 0, 1, stream) calls the driver and checks the result.
#define FLEXATTN_CUDA(function, ...) \
  ::flexattn::cuda::check(::flexattn::cuda::driver().function(__VA_ARGS__), #function)

inline CUdeviceptr address_of(const void* pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}
inline CUstream stream_of(void* stream) { return static_cast<CUstream>(stream); }

}  // namespace flexattn::cuda
