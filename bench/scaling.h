#pragma once

// A workload's real times on 1 thread, on all, and on counts between.

#include <span>
#include <string>
#include <vector>

#include "bench/measure.h"
#include "bench/workloads.h"

namespace flexattn::bench {

struct Scaling {
  struct Point {
    int threads = 1;
    double seconds = 0;       // The median.
    double speedup = 0;       // The median of the rounds' ratios to one thread.
    double slow_seconds = 0;  // The 99th percentile of all calls.
  };

  std::string name;
  std::vector<Point> points;
  Accuracy accuracy;
};

// The counts take turns for `options.seconds`, and for at least five rounds. The largest is that of
// `options.execution`.
Scaling measure_scaling(const Workload& workload, const MeasureOptions& options);

// An SVG chart of the speed-ups.
std::string draw_scaling(std::span<const Scaling> results);

}  // namespace flexattn::bench
