#pragma once

// A stand-in for libcuda.so.1 with two Hopper GPUs, of which the first has no memory pools. Their
// memory is the host's, and kernels do not run. It is for one thread.

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

namespace flexattn::test {

// An allocation, a release, a copy, a load or a launch.
struct DriverCall {
  std::string name;
  int device = -1;  // The one that was current.
  void* stream = nullptr;
  bool has_stream = false;
};

struct FakeDriver {
  struct Allocation {
    std::size_t bytes = 0;
    int device = 0;
  };

  // These two count only before the library's first call.
  int version = 0;  // 0 is that of cuda.h.
  int major_capability = 9;
  bool compiles_ptx = true;

  int current = -1;  // -1 is no context.
  std::vector<DriverCall> calls;
  std::map<std::uintptr_t, Allocation> allocations;
  // This many more allocations succeed. -1 is no limit.
  std::int64_t allocations_left = -1;
  bool capturing = false;
  // Stands in for each kernel, if it is set. It gets the first parameter.
  std::function<void(const void*)> kernel;
  // Queued copies from `pinned`. Waiting for any stream ends them.
  int late_reads = 0;
  // Page-locked host memory, which a real GPU reads only once the stream has come to the copy.
  const void* pinned = nullptr;
  // Uses of memory, a pool or a kernel outside its bounds or from another GPU.
  std::vector<std::string> misuses;
  // Of each GPU. One is added to reset it, which only its context's id shows.
  std::array<int, 2> resets = {};
};

FakeDriver& fake_driver();

}  // namespace flexattn::test
