#pragma once

#include "flexattn/execution.h"

namespace flexattn {

inline constexpr int kMaxThreads = 4096;

// `pool.run`, for a `count` of at most kMaxThreads, with its contract enforced: each task runs
// exactly once, and none is running when this returns or throws. Allocates nothing.
void run_on_pool(ThreadPool& pool, int count, ThreadPool::Task task, void* context);

}  // namespace flexattn
