#include "python/gil.h"

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <thread>

namespace flexattn::python {
namespace {

std::atomic<bool> exiting{false};
std::atomic<int> releasing{0};

// Uses of objects share it, and a fork holds it alone.
auto& uses = *new SharedMutex();
constinit thread_local int uses_of_thread = 0;
constinit thread_local std::uint32_t depth_before_fork = 0;

// Before 3.14, Python ends a thread that wants the GIL after shutdown has begun by unwinding it,
// which terminates the process at the first destructor. Later versions park the thread, like this.
template <class Function>
void park_if_unwound(const Function& function) noexcept {
  try {
    function();
  } catch (...) {
    while (true) {
      pause();
    }
  }
}

}  // namespace

WithoutGil::~WithoutGil() {
  park_if_unwound([&] { PyEval_RestoreThread(state_); });
}

ObjectUse::ObjectUse() {
  if (uses_of_thread++ == 0) {
    uses.lock_shared();
  }
}

ObjectUse::~ObjectUse() {
  if (--uses_of_thread == 0) {
    uses.unlock_shared();
  }
}

// The forking thread counts as a user, since other hooks may call the library.
void before_fork() {
  depth_before_fork = fork_depth();
  if (uses_of_thread++ == 0) {
    const WithoutGil released;
    uses.lock();
  }
}

void after_fork() {
  if (--uses_of_thread == 0 && depth_before_fork == fork_depth()) {
    uses.unlock();
  }
}

std::shared_ptr<const void> owner_of(void* object, void (*release)(void*)) {
  return {object, [release](void* held) {
            ++releasing;
            if (!exiting) {
              park_if_unwound([&] {
                const PyGILState_STATE state = PyGILState_Ensure();
                release(held);
                PyGILState_Release(state);
              });
            }
            --releasing;
          }};
}

void stop_releasing() {
  exiting = true;
  const WithoutGil released;
  // The wait is bounded, since the child of a fork inherits the count but not the threads.
  for (int tries = 0; releasing > 0 && tries < 1000; ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

}  // namespace flexattn::python
