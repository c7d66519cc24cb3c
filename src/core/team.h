#pragma once

// OpenMP's threads, for a program that computes on them too.

#include "flexattn/execution.h"

namespace flexattn {

int default_team_size();
// Whether that comes from OMP_NUM_THREADS or from a call of the program's.
bool team_size_was_chosen();

// Whether OpenMP binds threads to places, or the calling thread is in one of its regions.
bool openmp_is_in_charge();

// Calls `task(context, i)` for each i in [0, count) on a team of `threads`, or of fewer if the
// system has no room for them. It works in the child of a fork too.
void run_on_team(int threads, int count, ThreadPool::Task task, void* context);

}  // namespace flexattn
