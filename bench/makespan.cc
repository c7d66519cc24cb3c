#include "bench/makespan.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <queue>

namespace flexattn::bench {
namespace {

struct Thread {
  double free_at = 0;
  std::span<const plan::WorkItem> items = {};  // What it has not started of its turn.
  // The nodes that it must still report to, each with the rows written. The last comes first.
  std::vector<std::pair<std::int64_t, std::int64_t>> arrivals = {};
};

}  // namespace

double Costs::total() const {
  return std::reduce(items.begin(), items.end()) + std::reduce(nodes.begin(), nodes.end());
}

double makespan(const plan::Schedule& schedule, int threads, const Costs& costs) {
  const plan::MergeTrees& trees = schedule.trees();
  std::vector<std::int64_t> pending(trees.nodes().size());
  std::ranges::transform(trees.nodes(), pending.begin(),
                         [&](const plan::MergeNode& node) { return trees.rows_awaited(node); });
  std::vector<Thread> team(threads);
  std::int64_t next_turn = 0;
  // Starts the thread's next piece, or returns false if there is none.
  const auto advance = [&](Thread& thread) {
    while (!thread.arrivals.empty()) {
      const auto [index, rows] = thread.arrivals.back();
      thread.arrivals.pop_back();
      pending[index] -= rows;
      if (pending[index] == 0) {
        const plan::MergeNode& node = trees.nodes()[index];
        thread.free_at += costs.nodes[index];
        if (node.parent >= 0) {
          thread.arrivals.emplace_back(node.parent, trees.merges()[node.merge].rows);
        }
        return true;
      }
    }
    if (thread.items.empty()) {
      if (next_turn == schedule.turns()) {
        return false;
      }
      thread.items = schedule.turn(next_turn++);
    }
    const plan::WorkItem& item = thread.items.front();
    thread.items = thread.items.subspan(1);
    thread.free_at += costs.items[&item - schedule.items().data()];
    trees.climb(item, [&](std::int64_t node, std::int64_t rows) {
      thread.arrivals.emplace(thread.arrivals.begin(), node, rows);
      return false;
    });
    return true;
  };

  using Event = std::pair<double, int>;
  std::priority_queue<Event, std::vector<Event>, std::greater<>> events;
  for (int index = 0; index < threads; ++index) {
    events.emplace(0, index);
  }
  double now = 0;
  while (!events.empty()) {
    const int index = events.top().second;
    now = events.top().first;
    events.pop();
    if (advance(team[index])) {
      events.emplace(team[index].free_at, index);
    }
  }
  return now;
}

}  // namespace flexattn::bench
