#include "core/fork.h"

#include <pthread.h>

#include <memory>

namespace flexattn {
namespace {

// Guards share it, and a fork takes it alone. glibc lets readers pass a waiting writer, which is
// what lets guards nest.
constexpr pthread_rwlock_t kOpenGate = PTHREAD_RWLOCK_INITIALIZER;
pthread_rwlock_t gate = kOpenGate;
std::uint32_t depth = 0;

[[maybe_unused]] const int kRegistered =
    pthread_atfork([] { pthread_rwlock_wrlock(&gate); }, [] { pthread_rwlock_unlock(&gate); },
                   [] {
                     gate = kOpenGate;
                     ++depth;
                   });

}  // namespace

std::uint32_t fork_depth() { return depth; }

ForkGuard::ForkGuard() { pthread_rwlock_rdlock(&gate); }
ForkGuard::~ForkGuard() { pthread_rwlock_unlock(&gate); }

void SharedMutex::lock() {
  renew_after_fork();
  const std::scoped_lock turn(locks_.turnstile);
  locks_.holders.lock();
}

void SharedMutex::lock_shared() {
  renew_after_fork();
  const std::scoped_lock turn(locks_.turnstile);
  locks_.holders.lock_shared();
}

void SharedMutex::renew_after_fork() {
  if (depth_ == depth) [[likely]] {
    return;
  }
  static constinit std::mutex renewing;
  const GuardedLock lock(renewing);
  if (depth_ != depth) {
    std::construct_at(&locks_);
    depth_ = depth;
  }
}

}  // namespace flexattn
