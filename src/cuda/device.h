#pragma once

// GPUs and their memory. Streams are `void*`, as in the public API.

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace flexattn::cuda {

struct Driver;

// Of every Buffer, and of the workspace that the kernels' executor is given.
inline constexpr std::size_t kDeviceAlignment = 256;

// That the kernels run on.
inline constexpr int kOldestCapability = 80;

struct DeviceProperties {
  std::string name;
  int capability = 0;  // 10 * major + minor: 90 for Hopper.
  int multiprocessors = 0;
  int shared_bytes_per_block = 0;  // The most that a kernel can opt in to.
  int l2_bytes = 0;
  std::size_t memory_bytes = 0;
  bool memory_pools = false;  // A fraction of a virtual GPU has none.
};

// `index`, or for -1 the calling thread's current GPU, which is 0 if it has none. Throws
// invalid_argument if there is no such GPU.
int normalize_device(int index);

const DeviceProperties& properties(int device);

// Makes a GPU's primary context, which the CUDA runtime and PyTorch use too, current on this
// thread, and then restores the caller's. Every allocation, copy and launch happens inside one.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard();

 private:
  void* previous_ = nullptr;
  const Driver* restore_ = nullptr;  // Set if the context was switched.
};

// Differs between GPUs, and before and after a reset of one, which takes its memory, streams and
// kernels with it. What is kept for a GPU is kept under this. Needs a guard.
int context_key(int device);

// Lets this thread allocate and free while some stream is being captured, which the driver would
// otherwise answer by ending that capture.
class OutsideCapture {
 public:
  OutsideCapture();
  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;
  ~OutsideCapture();

 private:
  const Driver& driver_;
  int mode_;
};

// Memory of one GPU. It takes its own guard, so it can be made and dropped anywhere. With no bytes
// it holds nothing. Failure is Error(out_of_memory).
class Buffer {
 public:
  Buffer() = default;
  // For any stream. Dropping it waits for the GPU's queued work.
  static Buffer lasting(int device, std::size_t bytes);
  // For work queued on `stream` before it is dropped, which the stream must outlive. Neither end
  // waits, and both can be captured in a graph. Without memory pools it is a lasting one, and
  // throws unsupported during a capture.
  static Buffer temporary(int device, std::size_t bytes, void* stream);
  // A lasting copy of host memory, complete on return.
  static Buffer copy_of(int device, std::span<const std::byte> host);

  Buffer(Buffer&& other) noexcept;
  Buffer& operator=(Buffer&& other) noexcept;
  ~Buffer();

  std::byte* data() const { return data_; }
  std::size_t size() const { return size_; }

 private:
  void release() noexcept;

  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
  int device_ = 0;
  int context_key_ = 0;
  bool temporary_ = false;
  void* stream_ = nullptr;
};

// These need a guard.

// Queues a copy of pageable host memory, which is free to change on return. Throws unsupported if
// the stream is being captured, since a replay would read the host memory again.
void upload(void* to, std::span<const std::byte> host, void* stream);
// Copies after the stream's queued work, and waits.
void download(std::span<std::byte> host, const void* from, void* stream);
// Queues the zeroing of a counter or a status, unless it is null.
void clear_word(std::int32_t* word, void* stream);
bool is_capturing(void* stream);
// A word of the host's memory that the GPU's kernels can write. The first call makes it, as 0.
std::uint64_t* host_word(int device);
bool has_host_word(int device);

}  // namespace flexattn::cuda
