#pragma once

// The library's own threads. Each thread that calls it gets a crew of helpers, which inherit its
// affinity mask and end with it.
//
// Unlike an OpenMP region, a job wakes only the helpers that it has tasks for, and never waits for
// one that has not started.

#include "flexattn/execution.h"

namespace flexattn {

// Calls `task(context, i)` for each i in [0, count). The crew first grows to `threads`, the caller
// included, if the system has room, and allocates only then. It works in the child of a fork too.
void run_on_crew(int threads, int count, ThreadPool::Task task, void* context);

// Whether the calling thread is in one of a crew's tasks.
bool in_crew_task();

}  // namespace flexattn
