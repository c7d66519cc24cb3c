#pragma once

// Ways for one thread to wait for another.

#include <sched.h>
#include <semaphore.h>
#include <unistd.h>

#include <chrono>

namespace flexattn {

using Clock = std::chrono::steady_clock;

class Semaphore {
 public:
  Semaphore() { sem_init(&semaphore_, 0, 0); }
  Semaphore(const Semaphore&) = delete;
  Semaphore& operator=(const Semaphore&) = delete;
  ~Semaphore() { sem_destroy(&semaphore_); }

  void post() { sem_post(&semaphore_); }
  void wait() {
    while (sem_wait(&semaphore_) != 0) {  // A signal interrupted it.
    }
  }

 private:
  sem_t semaphore_ = {};
};

inline void relax_cpu() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

// Looks at `ready` for about a microsecond.
template <class Ready>
bool glance(const Ready& ready) {
  for (int looks = 0; looks < 48; ++looks) {
    if (ready()) {
      return true;
    }
    relax_cpu();
  }
  return false;
}

// Keeps the core for that long at most.
template <class Ready>
bool spin_for(Clock::duration limit, const Ready& ready) {
  if (ready()) {
    return true;
  }
  for (const auto end = Clock::now() + limit; Clock::now() < end;) {
    if (glance(ready)) {
      return true;
    }
  }
  return false;
}

// The other thread may have lost its core. If this one sleeps, the system can give it this core.
inline constexpr std::chrono::microseconds kPatience{100};

// For waits that are rare or short, so that nobody need announce their end.
template <class Ready>
void wait_until(const Ready& ready) {
  if (!spin_for(kPatience, ready)) {
    while (!ready()) {
      usleep(20);
    }
  }
}

}  // namespace flexattn
