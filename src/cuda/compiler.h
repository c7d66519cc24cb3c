#pragma once

// Turns CUDA C++ into kernels, through NVRTC and a cache. Everything here is safe from many
// threads.

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "cuda/driver.h"

namespace flexattn::cuda {

// C++20, in which functions are __device__ by default. It can include the files of templates/cuda
// by name, as in `#include "mod_ops.cuh"`, and no other header: neither the toolkit's nor the
// standard library's. Built-in math functions and intrinsics need none.
struct Source {
  std::string text;
  std::string architecture;  // Such as "sm_80" or "sm_90a".
  // Names of `extern "C" __global__` functions.
  std::vector<std::string> kernels;
  std::vector<std::string> options = {};  // More of NVRTC's, such as "--ptxas-options=-v".
};

// A compiled Source. Its functions are valid while it lives.
class Program {
 public:
  Program(std::vector<std::string> kernels, std::string cubin, std::string log);
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  ~Program();

  // It is PTX, for the driver to compile, if NVRTC does not know the architecture.
  const std::string& cubin() const { return cubin_; }
  // The compiler's warnings and reports. Empty if the cubin came from the disk cache.
  const std::string& log() const { return log_; }

  // Source::kernels[kernel] on a GPU, allowed all the dynamic shared memory that a block can have.
  // The first call for a GPU loads the cubin there.
  CUfunction function(int device, std::size_t kernel) const;

 private:
  struct Module {
    int device = 0;
    CUmodule handle = nullptr;
    std::vector<CUfunction> functions;
  };

  std::vector<std::string> kernels_;
  std::string cubin_;
  std::string log_;
  mutable std::mutex mutex_;
  mutable std::map<int, Module> modules_;  // By context_key.
};

// The cache keeps this many programs, those used last.
inline constexpr std::size_t kCachedPrograms = 256;

// Compiles `source`, unless an equal one is cached in memory or in the folder FLEXATTN_CUDA_CACHE.
// Needs no GPU. Throws device_failure with the compiler's log, or unsupported without NVRTC.
std::shared_ptr<const Program> compile(const Source& source);

// How many times compile() has missed the cache in memory.
std::int64_t compilations();

}  // namespace flexattn::cuda
