#pragma once

// Locks that the child of a fork can use. The child has only the thread that forked, so a plain
// mutex that another thread held would stay locked in it for good.

#include <atomic>
#include <cstdint>
#include <mutex>
#include <shared_mutex>

namespace flexattn {

// How many forks lie between the process that loaded the library and this one.
std::uint32_t fork_depth();

// A fork on another thread waits until this is gone, so its child never sees the work half done.
// The work must not wait for the caller's code, nor for Python's lock: the forking thread may hold
// what they need. These may nest, and do not exclude each other.
class ForkGuard {
 public:
  ForkGuard();
  ForkGuard(const ForkGuard&) = delete;
  ForkGuard& operator=(const ForkGuard&) = delete;
  ~ForkGuard();
};

// Holds `mutex` under a ForkGuard, so no child inherits it locked.
class GuardedLock {
 public:
  explicit GuardedLock(std::mutex& mutex) : lock_(mutex) {}

 private:
  ForkGuard guard_;
  std::scoped_lock<std::mutex> lock_;
};

// For work too long for a fork to wait for. A child finds it unlocked. A stream of readers does not
// starve a writer, so a thread that holds it must not take it again.
class SharedMutex {
 public:
  void lock();
  void unlock() { locks_.holders.unlock(); }
  void lock_shared();
  void unlock_shared() { locks_.holders.unlock_shared(); }

 private:
  void renew_after_fork();

  struct Locks {
    std::mutex turnstile;
    std::shared_mutex holders;
  };
  Locks locks_;
  std::atomic<std::uint32_t> depth_ = fork_depth();
};

// What `make`, a lambda, returned when it was first called. It stands for a function's static
// variable, whose hidden lock a child could inherit.
template <class Make>
const auto& made_once(const Make& make) {
  using Value = decltype(make());
  static constinit std::atomic<const Value*> made = nullptr;
  if (made == nullptr) {
    const ForkGuard guard;
    static const Value kValue = make();
    made = &kValue;
  }
  return *made;
}

}  // namespace flexattn
