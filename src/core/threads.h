#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <exception>
#include <limits>
#include <span>

#include "core/memory.h"
#include "core/numa.h"
#include "flexattn/execution.h"

namespace flexattn {

// How many threads `execution` asks for: at least 1.
int thread_count(const Execution& execution);

// The same whatever the affinity mask and the quota are, for memory that later calls will use.
int most_threads(const Execution& execution);

// Whose threads serve the calls that have no pool, in the whole process.
enum class DefaultThreads {
  crew,  // Unless OpenMP is in charge.
  openmp,
  // The same, but the crew takes over for a while when OpenMP's regions wait for a thread without a
  // core. So any call may start threads.
  openmp_while_prompt,
};
void set_default_threads(DefaultThreads threads);

// Calls `task(context, i)` for each i in [0, count) on `pool`, or if it is null on the default
// threads, of which there are `threads` >= count. Tasks run with IEEE rounding and subnormals,
// whatever their threads have set, so that it does not matter which one runs them.
void run_tasks(ThreadPool* pool, int threads, int count, ThreadPool::Task task, void* context);

// Hands out items in order. Those from ends[n - 1] to ends[n] have their memory on node n, and go
// to its threads first.
class WorkQueues {
 public:
  explicit WorkQueues(std::span<const std::int64_t> ends) : ends_(ends) {
    for (std::size_t node = 0; node < ends.size(); ++node) {
      queues_[node].next = node > 0 ? ends[node - 1] : 0;
    }
  }

  std::int64_t size() const { return ends_.back(); }

  // Returns size() when none is left.
  std::int64_t take() {
    if (ends_.size() == 1) {
      return std::min(next(0)++, size());
    }
    const auto own = static_cast<std::size_t>(current_node());
    for (std::size_t step = 0; step < ends_.size(); ++step) {
      if (const std::size_t node = (own + step) % ends_.size(); next(node) < ends_[node]) {
        if (const std::int64_t item = next(node)++; item < ends_[node]) {
          return item;
        }
      }
    }
    return size();
  }

  void drop_rest() {
    for (std::size_t node = 0; node < ends_.size(); ++node) {
      next(node) = ends_[node];
    }
  }

 private:
  struct alignas(kCacheLine) Queue {
    std::int64_t next;
  };

  std::atomic_ref<std::int64_t> next(std::size_t node) {
    return std::atomic_ref(queues_[node].next);
  }

  std::span<const std::int64_t> ends_;
  std::array<Queue, kMostNodes> queues_;
};

// Calls `body(item, worker)` for each item of WorkQueues with these `ends`. `worker` is below
// `threads` and `workers`, and no two calls that run at once share it. If a call throws, the
// remaining items are dropped and one of the exceptions is rethrown. Allocates nothing.
template <class Body>
void parallel_for(ThreadPool* pool, int threads, std::span<const std::int64_t> ends,
                  const Body& body, int workers = std::numeric_limits<int>::max()) {
  struct Loop {
    const Body& body;
    std::atomic<bool> failed;
    std::exception_ptr error;
    WorkQueues items;
  } loop{body, false, {}, WorkQueues(ends)};

  const ThreadPool::Task work = [](void* context, int worker) noexcept {
    Loop& self = *static_cast<Loop*>(context);
    try {
      for (auto item = self.items.take(); item < self.items.size(); item = self.items.take()) {
        self.body(item, worker);
      }
    } catch (...) {
      self.items.drop_rest();
      if (!self.failed.exchange(true)) {
        self.error = std::current_exception();
      }
    }
  };
  run_tasks(pool, threads,
            static_cast<int>(std::min<std::int64_t>(std::min(threads, workers), ends.back())), work,
            &loop);
  if (loop.error) {
    std::rethrow_exception(loop.error);
  }
}

// The same for the items [0, items), which start in order.
template <class Body>
void parallel_for(ThreadPool* pool, int threads, std::int64_t items, const Body& body,
                  int workers = std::numeric_limits<int>::max()) {
  parallel_for(pool, threads, std::span(&items, 1), body, workers);
}

}  // namespace flexattn
