#include "cuda/device.h"

#include <array>
#include <atomic>
#include <mutex>
#include <utility>
#include <vector>

#include "core/check.h"
#include "cuda/driver.h"

namespace flexattn::cuda {
namespace {

// How much freed temporary memory a GPU's pool keeps. Mapping it again would cost more than a call.
constexpr cuuint64_t kPooledBytes = cuuint64_t{256} << 20;

// A value that the first caller makes. If that throws, the next caller tries again.
template <class T>
class Lazy {
 public:
  template <class Make>
  const T& get(const Make& make) {
    if (!ready_.load(std::memory_order_acquire)) {
      const std::scoped_lock lock(mutex_);
      if (!ready_.load(std::memory_order_relaxed)) {
        value_ = make();
        ready_.store(true, std::memory_order_release);
      }
    }
    return value_;
  }

  bool ready() const { return ready_.load(std::memory_order_acquire); }

 private:
  std::atomic<bool> ready_ = false;
  std::mutex mutex_;
  T value_{};
};

// Lasts as long as the process. Asking for the properties makes no context.
struct DeviceState {
  Lazy<DeviceProperties> properties;
  Lazy<CUcontext> context;
  Lazy<CUmemoryPool> pool;
  Lazy<CUstream> copy_stream;
  Lazy<std::uint64_t*> host_word;
};

DeviceState& state_of(int device) {
  static auto* const kStates = new std::vector<DeviceState>(driver().devices);
  require(device >= 0 && device < std::ssize(*kStates), "there is no cuda:", device,
          ": this machine has ", kStates->size(), kStates->size() == 1 ? " GPU" : " GPUs");
  return (*kStates)[device];
}

CUdevice handle_of(int device) {
  CUdevice handle = 0;
  FLEXATTN_CUDA(cuDeviceGet, &handle, device);
  return handle;
}

// Lets this thread allocate and free while some stream is being captured, which the driver would
// otherwise answer by ending that capture.
class OutsideCapture {
 public:
  OutsideCapture() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }
  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;
  ~OutsideCapture() { driver_.cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  const Driver& driver_ = driver();
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

CUmemoryPool pool_of(int device) {
  return state_of(device).pool.get([&] {
    const OutsideCapture outside;
    CUmemPoolProps description = {};
    description.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    description.location = {CU_MEM_LOCATION_TYPE_DEVICE, device};
    CUmemoryPool pool = nullptr;
    FLEXATTN_CUDA(cuMemPoolCreate, &pool, &description);
    cuuint64_t kept = kPooledBytes;
    FLEXATTN_CUDA(cuMemPoolSetAttribute, pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &kept);
    return pool;
  });
}

std::byte* allocated(CUresult result, CUdeviceptr address, int device, std::size_t bytes) {
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    fail(ErrorCode::out_of_memory, "cuda:", device, " is out of memory: ", bytes,
         " more bytes are needed");
  }
  check(result, "allocating GPU memory");
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace

int normalize_device(int index) {
  if (index == -1) {
    CUcontext current = nullptr;
    FLEXATTN_CUDA(cuCtxGetCurrent, &current);
    CUdevice handle = 0;
    if (current != nullptr) {
      FLEXATTN_CUDA(cuCtxGetDevice, &handle);
    }
    // The driver's handles are the ordinals.
    index = handle;
  }
  state_of(index);
  return index;
}

const DeviceProperties& properties(int device) {
  return state_of(device).properties.get([&] {
    const CUdevice handle = handle_of(device);
    const auto attribute = [&](CUdevice_attribute which) {
      int value = 0;
      FLEXATTN_CUDA(cuDeviceGetAttribute, &value, which, handle);
      return value;
    };
    std::array<char, 256> name{};
    FLEXATTN_CUDA(cuDeviceGetName, name.data(), name.size() - 1, handle);
    std::size_t memory = 0;
    FLEXATTN_CUDA(cuDeviceTotalMem, &memory, handle);
    return DeviceProperties{
        .name = name.data(),
        .capability = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                      attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
        .multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
        .shared_bytes_per_block = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
        .l2_bytes = attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE),
        .memory_bytes = memory};
  });
}

DeviceGuard::DeviceGuard(int device) {
  CUcontext wanted = state_of(device).context.get([&] {
    CUcontext context = nullptr;
    FLEXATTN_CUDA(cuDevicePrimaryCtxRetain, &context, handle_of(device));
    return context;
  });
  CUcontext current = nullptr;
  FLEXATTN_CUDA(cuCtxGetCurrent, &current);
  if (current != wanted) {
    FLEXATTN_CUDA(cuCtxSetCurrent, wanted);
    previous_ = current;
    restore_ = &driver();
  }
}

DeviceGuard::~DeviceGuard() {
  if (restore_ != nullptr) {
    restore_->cuCtxSetCurrent(static_cast<CUcontext>(previous_));
  }
}

Buffer Buffer::lasting(int device, std::size_t bytes) {
  Buffer buffer;
  if (bytes > 0) {
    const DeviceGuard guard(device);
    const OutsideCapture outside;
    CUdeviceptr address = 0;
    const CUresult result = driver().cuMemAlloc(&address, bytes);
    buffer.data_ = allocated(result, address, device, bytes);
    buffer.size_ = bytes;
    buffer.device_ = device;
  }
  return buffer;
}

Buffer Buffer::temporary(int device, std::size_t bytes, void* stream) {
  Buffer buffer;
  if (bytes > 0) {
    const DeviceGuard guard(device);
    CUdeviceptr address = 0;
    const CUresult result =
        driver().cuMemAllocFromPoolAsync(&address, bytes, pool_of(device), stream_of(stream));
    buffer.data_ = allocated(result, address, device, bytes);
    buffer.size_ = bytes;
    buffer.device_ = device;
    buffer.temporary_ = true;
    buffer.stream_ = stream;
  }
  return buffer;
}

Buffer Buffer::copy_of(int device, std::span<const std::byte> host) {
  Buffer buffer = lasting(device, host.size());
  if (!host.empty()) {
    const DeviceGuard guard(device);
    const OutsideCapture outside;
    // A stream of our own, so that the wait is for the copy alone.
    CUstream stream = state_of(device).copy_stream.get([] {
      CUstream made = nullptr;
      FLEXATTN_CUDA(cuStreamCreate, &made, CU_STREAM_NON_BLOCKING);
      return made;
    });
    upload(buffer.data(), host, stream);
    FLEXATTN_CUDA(cuStreamSynchronize, stream);
  }
  return buffer;
}

Buffer::Buffer(Buffer&& other) noexcept { *this = std::move(other); }

Buffer& Buffer::operator=(Buffer&& other) noexcept {
  if (this != &other) {
    release();
    data_ = std::exchange(other.data_, nullptr);
    size_ = std::exchange(other.size_, 0);
    device_ = other.device_;
    temporary_ = other.temporary_;
    stream_ = other.stream_;
  }
  return *this;
}

Buffer::~Buffer() { release(); }

void Buffer::release() noexcept {
  if (data_ == nullptr) {
    return;
  }
  try {
    const DeviceGuard guard(device_);
    if (temporary_) {
      driver().cuMemFreeAsync(address_of(data_), stream_of(stream_));
    } else {
      const OutsideCapture outside;
      driver().cuMemFree(address_of(data_));
    }
  } catch (...) {  // NOLINT(bugprone-empty-catch): the driver has shut down, and freed it.
  }
}

void upload(void* to, std::span<const std::byte> host, void* stream) {
  if (host.empty()) {
    return;
  }
  if (is_capturing(stream)) {
    fail(ErrorCode::unsupported,
         "a run that copies from the host cannot be captured in a CUDA graph: make the plan before "
         "the capture, with its tensors and the score mod's tables on the GPU");
  }
  FLEXATTN_CUDA(cuMemcpyHtoDAsync, address_of(to), host.data(), host.size(), stream_of(stream));
}

void download(std::span<std::byte> host, const void* from, void* stream) {
  if (!host.empty()) {
    FLEXATTN_CUDA(cuMemcpyDtoHAsync, host.data(), address_of(from), host.size(), stream_of(stream));
    FLEXATTN_CUDA(cuStreamSynchronize, stream_of(stream));
  }
}

void clear_word(std::int32_t* word, void* stream) {
  if (word != nullptr) {
    FLEXATTN_CUDA(cuMemsetD32Async, address_of(word), 0, 1, stream_of(stream));
  }
}

bool is_capturing(void* stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  FLEXATTN_CUDA(cuStreamIsCapturing, stream_of(stream), &status);
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

std::uint64_t* host_word(int device) {
  return state_of(device).host_word.get([] {
    const OutsideCapture outside;
    void* memory = nullptr;
    FLEXATTN_CUDA(cuMemHostAlloc, &memory, sizeof(std::uint64_t), CU_MEMHOSTALLOC_DEVICEMAP);
    return new (memory) std::uint64_t{0};
  });
}

bool has_host_word(int device) { return state_of(device).host_word.ready(); }

}  // namespace flexattn::cuda
