#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <thread>

#include "core/math.h"
#include "core/memory.h"

namespace flexattn::dispatch {

// The scratch memory of one run: the caller's, or else a buffer that the calling thread keeps.
class Workspace {
 public:
  // What a caller must provide so that `bytes` remain after alignment.
  static constexpr std::size_t padded(std::size_t bytes) { return bytes + kCacheLine; }

  // `given` is empty or has at least padded(bytes). It is an error if another run is using it. The
  // thread does not keep a new buffer of more than `most_kept`.
  Workspace(std::span<std::byte> given, std::size_t bytes, std::size_t most_kept = SIZE_MAX);
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace();

  // Aligned to a cache line.
  std::byte* data() const { return data_; }

 private:
  struct Buffer {
    std::shared_ptr<std::byte> memory;
    std::size_t bytes = 0;
  };

  // These keep the list of the callers' workspaces that are in use.
  void claim(std::span<std::byte> given);
  void give_up();

  Span claimed_;
  std::thread::id thread_;
  Workspace* next_ = nullptr;
  Buffer borrowed_;
  bool keeps_ = true;
  std::byte* data_ = nullptr;
};

}  // namespace flexattn::dispatch
