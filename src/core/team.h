#pragma once

// OpenMP's threads: the default pool.

#include "flexattn/execution.h"

namespace flexattn {

int default_team_size();

// Calls `task(context, i)` for each i in [0, count) on a team of `threads`, or of fewer if the
// system has no room for them. It works in the child of a fork too.
void run_on_team(int threads, int count, ThreadPool::Task task, void* context);

}  // namespace flexattn
