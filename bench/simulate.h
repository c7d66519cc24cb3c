#pragma once

// A workload on more threads than the machine has: the real plan for that many, with each of its
// pieces timed on one thread.

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "bench/measure.h"
#include "bench/workloads.h"

namespace flexattn::bench {

struct Simulation {
  int threads = 0;
  int threads_used = 0;
  std::int64_t items = 0;
  double alone = 0;     // The seconds of the call as it is planned for one thread.
  double serial = 0;    // Those of checks, planning, and all else outside the items.
  double work = 0;      // Those of all items and merges.
  double makespan = 0;  // Those from waking the threads until the last is done.
  double reading = 0;   // Those that the nodes need to deliver the call's bytes.
  double hop = 0;       // Those that a cache line took between two real threads.
  // The call's real seconds, if the machine has that many threads.
  std::optional<double> measured = {};
  Accuracy accuracy = {};

  double seconds() const { return serial + makespan; }
  double balance() const { return work / (threads * makespan); }
  double growth() const { return (serial + work) / alone; }
  double speedup() const { return alone / seconds(); }
  double speedup_with_bandwidth() const { return alone / (serial + std::max(makespan, reading)); }
};

// Whether the workload is one call of attention, forward or backward.
bool can_simulate(const Workload& workload);

// One for each of `threads`, on NUMA nodes that deliver so many bytes a second. The plans take
// turns for `options.seconds`, each run is planned anew, and each piece counts with its median
// time.
std::vector<Simulation> simulate(const Workload& workload, std::span<const int> threads,
                                 std::span<const double> bandwidths, const MeasureOptions& options);

}  // namespace flexattn::bench
