#include "cuda/device.h"

#include <array>
#include <atomic>
#include <deque>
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

// A GPU's primary context, from its start or a reset to the next reset.
struct ContextState {
  CUcontext handle = nullptr;
  unsigned long long id = 0;  // NOLINT(google-runtime-int): the driver's type.
  int key = 0;
  Lazy<CUmemoryPool> pool;
  Lazy<CUstream> copy_stream;
  Lazy<std::uint64_t*> host_word;
};

// Lasts as long as the process. Asking for the properties makes no context.
struct DeviceState {
  Lazy<DeviceProperties> properties;
  std::mutex mutex;
  std::deque<ContextState> contexts;  // Under the mutex.
  std::atomic<ContextState*> context = nullptr;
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

bool is_alive(const ContextState* context) {
  if (context == nullptr) {
    return false;
  }
  auto id = context->id;
  const CUresult result = driver().cuCtxGetId(context->handle, &id);
  return result != CUDA_ERROR_CONTEXT_IS_DESTROYED && result != CUDA_ERROR_INVALID_CONTEXT &&
         id == context->id;
}

CUcontext primary_context(int device) {
  DeviceState& state = state_of(device);
  if (!is_alive(state.context)) {
    const std::scoped_lock lock(state.mutex);
    if (!is_alive(state.context)) {
      ContextState& context = state.contexts.emplace_back();
      context.key = device + driver().devices * static_cast<int>(state.contexts.size() - 1);
      FLEXATTN_CUDA(cuDevicePrimaryCtxRetain, &context.handle, handle_of(device));
      FLEXATTN_CUDA(cuCtxGetId, context.handle, &context.id);
      state.context = &context;
    }
  }
  return state.context.load()->handle;
}

// Needs a guard.
ContextState& context_of(int device) { return *state_of(device).context; }

CUmemoryPool pool_of(int device) {
  return context_of(device).pool.get([&] {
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
        .memory_bytes = memory,
        .memory_pools = attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED) != 0};
  });
}

DeviceGuard::DeviceGuard(int device) {
  CUcontext wanted = primary_context(device);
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

int context_key(int device) { return context_of(device).key; }

OutsideCapture::OutsideCapture() : driver_(driver()) {
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  driver_.cuThreadExchangeStreamCaptureMode(&mode);
  mode_ = mode;  // NOLINT(cppcoreguidelines-prefer-member-initializer)
}

OutsideCapture::~OutsideCapture() {
  auto mode = static_cast<CUstreamCaptureMode>(mode_);
  driver_.cuThreadExchangeStreamCaptureMode(&mode);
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
    buffer.context_key_ = context_key(device);
  }
  return buffer;
}

Buffer Buffer::temporary(int device, std::size_t bytes, void* stream) {
  Buffer buffer;
  if (bytes > 0) {
    const DeviceGuard guard(device);
    if (!properties(device).memory_pools) {
      if (is_capturing(stream)) {
        fail(ErrorCode::unsupported, "cuda:", device,
             " has no memory pools, so only the run of a plan with a workspace can be captured");
      }
      return lasting(device, bytes);
    }
    CUdeviceptr address = 0;
    const CUresult result =
        driver().cuMemAllocFromPoolAsync(&address, bytes, pool_of(device), stream_of(stream));
    buffer.data_ = allocated(result, address, device, bytes);
    buffer.size_ = bytes;
    buffer.device_ = device;
    buffer.context_key_ = context_key(device);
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
    CUstream stream = context_of(device).copy_stream.get([] {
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
    context_key_ = other.context_key_;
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
    if (context_key(device_) != context_key_) {
      return;  // A reset has freed it, and its address may be another's by now.
    }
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
  return context_of(device).host_word.get([] {
    const OutsideCapture outside;
    void* memory = nullptr;
    FLEXATTN_CUDA(cuMemHostAlloc, &memory, sizeof(std::uint64_t), CU_MEMHOSTALLOC_DEVICEMAP);
    return new (memory) std::uint64_t{0};
  });
}

bool has_host_word(int device) { return context_of(device).host_word.ready(); }

}  // namespace flexattn::cuda
