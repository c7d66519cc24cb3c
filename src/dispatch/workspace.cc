#include "dispatch/workspace.h"

#include <utility>

#include "core/check.h"

namespace flexattn::dispatch {

Workspace::Buffer& Workspace::thread_buffer() {
  thread_local Buffer buffer;
  return buffer;
}

Workspace::Workspace(std::span<std::byte> given, std::size_t bytes) {
  if (given.data() != nullptr) {
    require(given.size() >= padded(bytes), "the workspace has ", given.size(),
            " bytes, but the plan needs ", padded(bytes));
    void* start = given.data();
    std::size_t space = given.size();
    data_ = static_cast<std::byte*>(std::align(kCacheLine, bytes, start, space));
    return;
  }
  // The buffer leaves the thread while it is in use, since a caller's pool may start another call
  // on this thread while this one waits.
  borrowed_ = std::exchange(thread_buffer(), {});
  if (borrowed_.memory == nullptr || borrowed_.bytes < bytes) {
    borrowed_ = {};
    borrowed_ = {allocate(bytes), bytes};
  }
  data_ = borrowed_.memory.get();
}

Workspace::~Workspace() {
  if (borrowed_.memory != nullptr) {
    thread_buffer() = std::move(borrowed_);
  }
}

}  // namespace flexattn::dispatch
