#pragma once

// How long a schedule takes on threads that do not slow each other down.

#include <vector>

#include "plan/schedule.h"

namespace flexattn::bench {

// What each of a schedule's items and merge nodes costs.
struct Costs {
  std::vector<double> items;
  std::vector<double> nodes;

  double total() const;
};

// As in the CPU backend, a free thread takes the next turn, and a node is done by the thread that
// finishes its last child.
double makespan(const plan::Schedule& schedule, int threads, const Costs& costs);

}  // namespace flexattn::bench
