#pragma once

#include <gtest/gtest.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <functional>

namespace flexattn::test {

// Runs `body` on a thread with 64 KiB of stack, or the least that the system allows.
inline void on_a_small_stack(std::function<void()> body) {
#ifdef __SANITIZE_ADDRESS__
  constexpr long kBytes = 512L * 1024;  // Its frames are several times as large.
#else
  constexpr long kBytes = 64L * 1024;
#endif
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  ASSERT_EQ(pthread_attr_setstacksize(&attributes, std::max(kBytes, sysconf(_SC_THREAD_STACK_MIN))),
            0);
  pthread_t thread{};
  const auto start = [](void* function) -> void* {
    (*static_cast<std::function<void()>*>(function))();
    return nullptr;
  };
  ASSERT_EQ(pthread_create(&thread, &attributes, start, &body), 0);
  pthread_join(thread, nullptr);
  pthread_attr_destroy(&attributes);
}

}  // namespace flexattn::test
