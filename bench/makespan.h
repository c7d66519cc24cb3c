#pragma once

// How long a schedule takes on threads that do not slow each other's arithmetic down.

#include <vector>

#include "cpu/attention/backward_schedule.h"
#include "plan/schedule.h"

namespace flexattn::bench {

struct Team {
  int threads = 1;
  // The seconds in which a cache line goes from one core to another. Starting, taking work and
  // ending take one each, on a line that the threads get one at a time.
  double hop = 0;
  double wake = 0;  // Those until an idle thread has seen a job.
};

// What each of a schedule's items and merge nodes costs.
struct Costs {
  std::vector<double> items;
  std::vector<double> nodes;

  double total() const;
};

// As in the CPU backend, a free thread takes the next turn, and a node is done by the thread that
// finishes its last child.
double makespan(const plan::Schedule& schedule, const Team& team, const Costs& costs);

struct BackwardCosts {
  struct Tile {
    std::int64_t key = 0;
    double compute = 0;
    double add = 0;
  };
  struct Item {
    std::vector<Tile> tiles;  // Only if it takes turns at its sums.
    double rest = 0;
  };
  struct Wave {
    std::int64_t end = 0;
    double seconds = 0;  // Of summing its notes, which counts as serial.
  };

  std::vector<Item> items;
  std::vector<double> closings;  // For each group.
  std::vector<Wave> waves;

  double total() const;
};

// With the waits of AddOrder, and a barrier after each wave.
double makespan(const cpu::BackwardSchedule& schedule, const Team& team,
                const BackwardCosts& costs);

}  // namespace flexattn::bench
