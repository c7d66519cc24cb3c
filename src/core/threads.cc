#include "core/threads.h"

#include <omp.h>

#include "core/check.h"

namespace flexattn {

int thread_count(const Execution& execution) {
  constexpr int kMaxThreads = 4096;
  require(execution.threads >= 0, "the thread count is negative: ", execution.threads);
  if (execution.threads > kMaxThreads) {
    fail(ErrorCode::limit_exceeded, "the thread count ", execution.threads,
         " is past the limit of ", kMaxThreads);
  }
  if (execution.pool == nullptr) {
    return execution.threads > 0 ? execution.threads : omp_get_max_threads();
  }
  const int available = execution.pool->threads();
  require(available > 0, "the thread pool reports ", available, " threads");
  return std::min(available, execution.threads > 0 ? execution.threads : kMaxThreads);
}

void run_tasks(ThreadPool* pool, int count, ThreadPool::Task task, void* context) {
  if (count <= 0) {
    return;
  }
  if (pool != nullptr) {
    pool->run(count, task, context);
  } else if (count == 1) {
    task(context, 0);
  } else {
    // libgomp rebuilds its team, which allocates and starts threads, whenever the size changes.
    // So a short list runs on the default team too, with the spare threads idle.
#pragma omp parallel num_threads(std::max(count, omp_get_max_threads()))
    for (int index = omp_get_thread_num(); index < count; index += omp_get_num_threads()) {
      task(context, index);
    }
  }
}

}  // namespace flexattn
