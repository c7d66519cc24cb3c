#include "fake_driver.h"

#include <cuda.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>

// Never destroyed, as a real driver outlasts the program's static objects.
flexattn::test::FakeDriver& flexattn::test::fake_driver() {
  static auto* const kDriver = new FakeDriver;
  return *kDriver;
}

namespace {

using flexattn::test::fake_driver;

// Every handle is the address of its GPU's entry here.
std::array<int, 2> gpus = {0, 1};

template <class Handle>
CUresult make(Handle* handle, int device = fake_driver().current) {
  *handle = device >= 0 ? reinterpret_cast<Handle>(&gpus.at(device)) : nullptr;
  return CUDA_SUCCESS;
}

int device_of(const void* handle) {
  return handle != nullptr ? *static_cast<const int*>(handle) : -1;
}

template <class T, class U>
CUresult give(T* to, U value) {
  *to = static_cast<T>(value);
  return CUDA_SUCCESS;
}

CUresult record(const char* name, int owner, const CUstream* stream = nullptr) {
  auto& driver = fake_driver();
  driver.calls.push_back(
      {name, driver.current, stream != nullptr ? *stream : nullptr, stream != nullptr});
  if (driver.current < 0 || owner != driver.current) {
    driver.misuses.emplace_back(name);
    return CUDA_ERROR_INVALID_CONTEXT;
  }
  return CUDA_SUCCESS;
}

void* pointer(CUdeviceptr address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

// The GPU with an allocation that holds all these bytes, or -1.
int owner_of(CUdeviceptr address, std::size_t bytes) {
  const auto& all = fake_driver().allocations;
  auto found = all.upper_bound(address);
  if (found == all.begin()) {
    return -1;
  }
  --found;
  return address + bytes <= found->first + found->second.bytes ? found->second.device : -1;
}

CUresult allocate(CUdeviceptr* address, std::size_t bytes, int owner, const CUstream* stream) {
  auto& driver = fake_driver();
  if (const CUresult result = record("allocate", owner, stream); result != CUDA_SUCCESS) {
    return result;
  }
  if (driver.allocations_left == 0) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  driver.allocations_left -= driver.allocations_left > 0 ? 1 : 0;
  *address = reinterpret_cast<CUdeviceptr>(std::aligned_alloc(256, (bytes + 255) / 256 * 256));
  driver.allocations[*address] = {bytes, owner};
  return CUDA_SUCCESS;
}

CUresult release(CUdeviceptr address, const CUstream* stream) {
  const CUresult result = record("free", owner_of(address, 1), stream);
  if (fake_driver().allocations.erase(address) > 0) {
    std::free(pointer(address));
  }
  return result;
}

template <class Work>
CUresult touch(const char* name, CUdeviceptr address, std::size_t bytes, CUstream stream,
               const Work& work) {
  const CUresult result = record(name, owner_of(address, bytes), &stream);
  if (result == CUDA_SUCCESS) {
    work();
  }
  return result;
}

}  // namespace

// NOLINTBEGIN(readability-*): the names are the driver's.
CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
// NVRTC asks for the driver's own cache of kernels.
CUresult cuGetExportTable(const void** table, const CUuuid*) {
  *table = nullptr;
  return CUDA_ERROR_NOT_SUPPORTED;
}
CUresult cuDriverGetVersion(int* version) {
  return give(version, fake_driver().version > 0 ? fake_driver().version : CUDA_VERSION);
}
CUresult cuDeviceGetCount(int* count) { return give(count, gpus.size()); }
CUresult cuDeviceGet(CUdevice* device, int index) { return give(device, index); }
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) { return give(bytes, std::size_t{80} << 30); }
CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  return std::snprintf(name, size, "Fake %d", device) > 0 ? CUDA_SUCCESS : CUDA_ERROR_UNKNOWN;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
      return give(value, device);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return give(value, fake_driver().major_capability);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return give(value, 132);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return give(value, 227 << 10);
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE:
      return give(value, 50 << 20);
    default:
      return give(value, 0);
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return make(context, device);
}
CUresult cuCtxGetCurrent(CUcontext* context) { return make(context); }
CUresult cuCtxSetCurrent(CUcontext context) {
  return give(&fake_driver().current, device_of(context));
}
CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {
  return give(id, device_of(context) + 2 * fake_driver().resets.at(device_of(context)));
}
CUresult cuCtxSynchronize() { return record("wait for all", fake_driver().current); }
CUresult cuCtxGetDevice(CUdevice* device) { return give(device, fake_driver().current); }

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* properties) {
  return properties->location.id == 0 ? CUDA_ERROR_NOT_SUPPORTED
                                      : make(pool, properties->location.id);
}
CUresult cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute, void*) { return CUDA_SUCCESS; }
CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return allocate(address, bytes, fake_driver().current, nullptr);
}
CUresult cuMemAllocFromPoolAsync(CUdeviceptr* address, size_t bytes, CUmemoryPool pool,
                                 CUstream stream) {
  return allocate(address, bytes, device_of(pool), &stream);
}
CUresult cuMemHostAlloc(void** memory, size_t bytes, unsigned) {
  return give(memory, std::malloc(bytes));
}
CUresult cuMemFree(CUdeviceptr address) { return release(address, nullptr); }
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) { return release(address, &stream); }
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  fake_driver().late_reads += from == fake_driver().pinned ? 1 : 0;
  return touch("upload", to, bytes, stream, [&] { std::memcpy(pointer(to), from, bytes); });
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return touch("download", from, bytes, stream, [&] { std::memcpy(to, pointer(from), bytes); });
}
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count, CUstream stream) {
  return touch("set", to, count, stream, [&] { std::memset(pointer(to), value, count); });
}
CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
  return touch("set", to, 4 * count, stream,
               [&] { std::fill_n(static_cast<unsigned*>(pointer(to)), count, value); });
}

CUresult cuStreamCreate(CUstream* stream, unsigned) { return make(stream); }
CUresult cuStreamSynchronize(CUstream stream) {
  fake_driver().late_reads = 0;
  return record("wait", fake_driver().current, &stream);
}
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  const bool ours =
      stream == static_cast<void*>(&gpus[0]) || stream == static_cast<void*>(&gpus[1]);
  return give(status, fake_driver().capturing && !ours ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                                       : CU_STREAM_CAPTURE_STATUS_NONE);
}
CUresult cuStreamWaitEvent(CUstream, CUevent, unsigned) { return CUDA_SUCCESS; }
CUresult cuEventCreate(CUevent* event, unsigned) { return make(event); }
CUresult cuEventRecord(CUevent event, CUstream stream) {
  return record("event", device_of(event), &stream);
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  make(module);
  return std::memcmp(image, "\177ELF", 4) == 0 || fake_driver().compiles_ptx
             ? record("load", fake_driver().current)
             : CUDA_ERROR_JIT_COMPILER_NOT_FOUND;
}
CUresult cuModuleUnload(CUmodule module) { return record("unload", device_of(module)); }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char*) {
  return make(function, device_of(module));
}
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute, CUfunction) { return give(value, 0); }
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction, int, size_t) {
  return give(blocks, 1);
}
CUresult cuTensorMapEncodeTiled(CUtensorMap*, CUtensorMapDataType, cuuint32_t, void*,
                                const cuuint64_t*, const cuuint64_t*, const cuuint32_t*,
                                const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  return CUDA_SUCCESS;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void**) {
  if (fake_driver().kernel) {
    fake_driver().kernel(parameters[0]);
  }
  return record("launch", device_of(function), &config->hStream);
}
// NOLINTEND(readability-*)
