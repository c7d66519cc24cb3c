#include "cuda/compiler.h"

#include <algorithm>
#include <atomic>
#include <unordered_map>
#include <utility>

#include "core/check.h"
#include "cuda/device.h"
#include "cuda/disk_cache.h"
#include "cuda/nvrtc_library.h"

namespace flexattn::cuda {
namespace {

// Threads that want one program wait for each other here, and hold up no others.
struct Slot {
  std::mutex mutex;
  std::shared_ptr<const Program> program;
  std::uint64_t last_use = 0;  // Under the cache's mutex.
};

class Cache {
 public:
  std::shared_ptr<Slot> slot(const std::string& key) {
    std::shared_ptr<Slot> evicted;  // Unloaded after the lock is released.
    const std::scoped_lock lock(mutex_);
    auto found = slots_.find(key);
    if (found == slots_.end()) {
      if (slots_.size() == kCachedPrograms) {
        const auto oldest = std::ranges::min_element(
            slots_, {}, [](const auto& entry) { return entry.second->last_use; });
        evicted = std::move(oldest->second);
        slots_.erase(oldest);
      }
      found = slots_.emplace(key, std::make_shared<Slot>()).first;
    }
    found->second->last_use = ++clock_;
    return found->second;
  }

  std::atomic<std::int64_t> misses = 0;

 private:
  std::mutex mutex_;
  std::unordered_map<std::string, std::shared_ptr<Slot>> slots_;
  std::uint64_t clock_ = 0;
};

// Never destroyed: the driver may shut down first.
Cache& cache() {
  static auto* const kCache = new Cache;
  return *kCache;
}

std::string key_of(const Source& source) {
  std::string key = concat(source.architecture, "\n");
  for (const auto* words : {&source.kernels, &source.options}) {
    for (const std::string& word : *words) {
      key += concat(word, " ");
    }
    key += '\n';
  }
  return key + source.text;
}

}  // namespace

Program::Program(std::vector<std::string> kernels, std::string cubin, std::string log)
    : kernels_(std::move(kernels)), cubin_(std::move(cubin)), log_(std::move(log)) {}

Program::~Program() {
  for (const auto& [key, module] : modules_) {
    try {
      const DeviceGuard guard(module.device);
      if (key == context_key(module.device)) {
        // Its kernels may still be queued. Freeing memory waits for them and, unlike
        // cuCtxSynchronize, ends no capture on another thread.
        Buffer::lasting(module.device, 1);
        const OutsideCapture outside;
        driver().cuModuleUnload(module.handle);
      }
    } catch (...) {  // NOLINT(bugprone-empty-catch): the driver has shut down, and unloaded it.
    }
  }
}

CUfunction Program::function(int device, std::size_t kernel) const {
  const std::scoped_lock lock(mutex_);
  const DeviceGuard guard(device);
  Module& module = modules_[context_key(device)];
  module.device = device;
  if (module.functions.size() < kernels_.size()) {
    const OutsideCapture outside;
    if (module.handle == nullptr) {
      CUmodule handle = nullptr;
      FLEXATTN_CUDA(cuModuleLoadData, &handle, cubin_.data());
      module.handle = handle;
    }
    while (module.functions.size() < kernels_.size()) {
      CUfunction function = nullptr;
      FLEXATTN_CUDA(cuModuleGetFunction, &function, module.handle,
                    kernels_[module.functions.size()].c_str());
      int fixed = 0;
      FLEXATTN_CUDA(cuFuncGetAttribute, &fixed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function);
      FLEXATTN_CUDA(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                    properties(device).shared_bytes_per_block - fixed);
      module.functions.push_back(function);
    }
  }
  return module.functions.at(kernel);
}

std::shared_ptr<const Program> compile(const Source& source) {
  const std::string key = key_of(source);
  const std::shared_ptr<Slot> slot = cache().slot(key);
  const std::scoped_lock lock(slot->mutex);
  if (slot->program == nullptr) {
    ++cache().misses;
    const DiskCache disk(key);
    Compiled compiled;
    if (std::optional<std::string> stored = disk.read()) {
      compiled.cubin = std::move(*stored);
    } else {
      compiled = run_nvrtc(source);
      disk.write(compiled.cubin);
    }
    slot->program = std::make_shared<const Program>(source.kernels, std::move(compiled.cubin),
                                                    std::move(compiled.log));
  }
  return slot->program;
}

std::int64_t compilations() { return cache().misses; }

}  // namespace flexattn::cuda
