#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <limits>

#include "flexattn/execution.h"

namespace flexattn {

// How many threads `execution` asks for: at least 1.
int thread_count(const Execution& execution);

// Calls `task(context, i)` for each i in [0, count) on `pool`, or on a team of `threads` >= count
// of OpenMP's if it is null. This is the library's only OpenMP region. Tasks run with IEEE rounding
// and subnormals, whatever their threads have set, so that it does not matter which one runs them.
void run_tasks(ThreadPool* pool, int threads, int count, ThreadPool::Task task, void* context);

// Calls `body(item, worker)` for each item in [0, items), handing them out in order from one
// counter. `worker` is below `threads` and `workers`, and no two calls that run at once share it.
// If a call throws, the remaining items are dropped and one of the exceptions is rethrown.
// Allocates nothing.
template <class Body>
void parallel_for(ThreadPool* pool, int threads, std::int64_t items, const Body& body,
                  int workers = std::numeric_limits<int>::max()) {
  struct Loop {
    const Body& body;
    std::int64_t items;
    std::atomic<std::int64_t> next{0};
    std::atomic<bool> failed{false};
    std::exception_ptr error{};
  } loop{body, items};

  const ThreadPool::Task work = [](void* context, int worker) noexcept {
    Loop& self = *static_cast<Loop*>(context);
    try {
      for (std::int64_t item = self.next++; item < self.items; item = self.next++) {
        self.body(item, worker);
      }
    } catch (...) {
      self.next = self.items;
      if (!self.failed.exchange(true)) {
        self.error = std::current_exception();
      }
    }
  };
  run_tasks(pool, threads,
            static_cast<int>(std::min<std::int64_t>(std::min(threads, workers), items)), work,
            &loop);
  if (loop.error) {
    std::rethrow_exception(loop.error);
  }
}

}  // namespace flexattn
