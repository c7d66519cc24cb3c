#include "core/thread_own.h"

#include <utility>

namespace flexattn {
namespace {

constinit thread_local bool ending = false;

// One for all of a thread's objects, since glibc aborts if it has no memory to note a destructor.
struct Owner {
  ~Owner() {
    ending = true;
    while (first != nullptr) {
      delete std::exchange(first, first->next);
    }
  }

  ThreadOwned* first = nullptr;
};

}  // namespace

void ThreadOwned::adopt(ThreadOwned* object) {
  thread_local Owner owner;
  object->next = std::exchange(owner.first, object);
}

bool ThreadOwned::thread_is_ending() { return ending; }

}  // namespace flexattn
