#pragma once

// Objects that each thread makes when it first needs them, and that end with it.

#include <new>

namespace flexattn {

struct ThreadOwned {
  virtual ~ThreadOwned() = default;

  // Hands `object` to the calling thread, which must not be ending.
  static void adopt(ThreadOwned* object);
  static bool thread_is_ending();

  ThreadOwned* next = nullptr;
};

// The calling thread's T. Null if there is no memory for it, or once the thread has begun to end:
// the destructor of another thread-local or static object may still call the library.
template <class T>
T* thread_own() {
  static constinit thread_local T* own = nullptr;
  struct Holder final : ThreadOwned {
    ~Holder() override { own = nullptr; }
    T value;
  };
  if (own == nullptr && !ThreadOwned::thread_is_ending()) {
    if (auto* const holder = new (std::nothrow) Holder) {
      ThreadOwned::adopt(holder);
      own = &holder->value;
    }
  }
  return own;
}

}  // namespace flexattn
