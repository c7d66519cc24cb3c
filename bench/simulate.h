#pragma once

// A workload on more threads than the machine has: the real plan for that many, with each of its
// pieces timed on one thread.

#include <cstdint>
#include <span>
#include <vector>

#include "bench/measure.h"
#include "bench/workloads.h"

namespace flexattn::bench {

struct Simulation {
  int threads = 0;
  int threads_used = 0;
  std::int64_t items = 0;
  double work = 0;      // The seconds of all items and merges.
  double makespan = 0;  // The seconds until the last thread is done.
  double growth = 0;    // `work` over that of the plan for one thread.
  double planning = 0;  // The seconds of checks and planning, before any thread starts.
  Accuracy accuracy = {};

  double balance() const { return work / (threads * makespan); }
  double speedup() const { return work / growth / makespan; }
};

// Whether the workload is one forward call of attention.
bool can_simulate(const Workload& workload);

// One for each of `threads`. The plans take turns for `options.seconds`, and each piece counts with
// its best time.
std::vector<Simulation> simulate(const Workload& workload, std::span<const int> threads,
                                 const MeasureOptions& options);

}  // namespace flexattn::bench
