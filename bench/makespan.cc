#include "bench/makespan.h"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <queue>

#include "cpu/engines/tiles.h"

namespace flexattn::bench {
namespace {

struct Thread {
  double free_at = 0;
  std::span<const plan::WorkItem> items = {};  // What it has not started of its turn.
  // The nodes that it must still report to, each with the rows written. The last comes first.
  std::vector<std::pair<std::int64_t, std::int64_t>> arrivals = {};
};

// The cache lines that all threads of a job use. Each is asked for in order of time.
class Lines {
 public:
  explicit Lines(const Team& team) : hop_(team.threads > 1 ? team.hop : 0), wake_(team.wake) {}

  double hop() const { return hop_; }
  double start_of(int thread) const { return thread == 0 ? 0 : wake_ + thread * hop_; }
  // These return when the thread can go on.
  double take(double now) { return use(queue_, now); }
  double leave(double now) { return use(exit_, take(now)); }

 private:
  double use(double& free_at, double now) const { return free_at = std::max(free_at, now) + hop_; }

  double hop_;
  double wake_;
  double queue_ = 0;
  double exit_ = 0;
};

// One wave, from time 0. Items wait only for earlier ones, so they can be placed in order.
class BackwardWave {
 public:
  BackwardWave(const cpu::BackwardSchedule& schedule, const BackwardCosts& costs)
      : schedule_(schedule), costs_(costs), groups_(schedule.groups().size()) {}

  double run(Span items, const Team& team) {
    Lines lines(team);
    std::priority_queue<double, std::vector<double>, std::greater<>> free;
    for (int thread = 0; thread < team.threads; ++thread) {
      free.push(lines.start_of(thread));
    }
    for (std::int64_t index = items.begin; index < items.end; ++index) {
      const double start = lines.take(free.top());
      free.pop();
      free.push(end_of(index, start, lines.hop()));
    }
    double end = 0;
    for (; !free.empty(); free.pop()) {
      end = lines.leave(free.top());
    }
    return std::max(end, last_closing_);
  }

 private:
  struct Group {
    std::map<std::int64_t, double> clear;  // When the blocks so far have passed each tile.
    double open = 0;
    double end = 0;
  };

  // The thread of a group's last block counts as the one that writes its sums out.
  double end_of(std::int64_t index, double now, double hop) {
    const cpu::BackwardItem& item = schedule_.items()[index];
    const BackwardCosts::Item& cost = costs_.items[index];
    if (!item.is_block()) {
      return now + cost.rest;
    }
    const cpu::SumGroup& planned = schedule_.groups()[item.groups.begin];
    Group& group = groups_[item.groups.begin];
    if (item.block == planned.blocks.begin) {
      now = group.open = std::max(now, planned.after >= 0 ? groups_[planned.after].end : 0);
    }
    const Span keys = schedule_.blocks()[item.block].visits.keys;
    std::int64_t passed = round_down(keys.begin, cpu::kTileKeys);
    const auto pass_to = [&](std::int64_t key) {
      for (; passed < key; passed += cpu::kTileKeys) {
        group.clear[passed] = std::max(group.clear[passed], now + hop);
      }
    };
    for (const BackwardCosts::Tile& tile : cost.tiles) {
      pass_to(tile.key);
      now = std::max({now + tile.compute, group.clear[tile.key], group.open}) + tile.add;
      pass_to(tile.key + cpu::kTileKeys);
    }
    pass_to(keys.end);
    now += cost.rest;
    group.end = std::max(group.end, now);
    if (item.block + 1 == planned.blocks.end) {
      group.end += costs_.closings[item.groups.begin];
      last_closing_ = std::max(last_closing_, group.end);
      now += costs_.closings[item.groups.begin];
    }
    return now;
  }

  const cpu::BackwardSchedule& schedule_;
  const BackwardCosts& costs_;
  std::vector<Group> groups_;
  double last_closing_ = 0;
};

}  // namespace

double Costs::total() const {
  return std::reduce(items.begin(), items.end()) + std::reduce(nodes.begin(), nodes.end());
}

double makespan(const plan::Schedule& schedule, const Team& team, const Costs& costs) {
  Lines lines(team);
  const plan::MergeTrees& trees = schedule.trees();
  std::vector<std::int64_t> pending(trees.nodes().size());
  std::ranges::transform(trees.nodes(), pending.begin(), plan::MergeTrees::rows_awaited);
  std::vector<Thread> threads(team.threads);
  std::int64_t next_turn = 0;
  // Starts the thread's next piece, or returns false if there is none.
  const auto advance = [&](Thread& thread) {
    while (!thread.arrivals.empty()) {
      const auto [index, rows] = thread.arrivals.back();
      thread.arrivals.pop_back();
      pending[index] -= rows;
      thread.free_at += lines.hop();
      if (pending[index] == 0) {
        const plan::MergeNode& node = trees.nodes()[index];
        thread.free_at += costs.nodes[index];
        if (node.parent >= 0) {
          thread.arrivals.emplace_back(node.parent, node.rows.size());
        }
        return true;
      }
    }
    if (thread.items.empty()) {
      if (next_turn == schedule.turns()) {
        return false;
      }
      thread.free_at = lines.take(thread.free_at);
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
  for (int index = 0; index < team.threads; ++index) {
    threads[index].free_at = lines.start_of(index);
    events.emplace(threads[index].free_at, index);
  }
  double end = 0;
  while (!events.empty()) {
    const auto [now, index] = events.top();
    events.pop();
    if (advance(threads[index])) {
      events.emplace(threads[index].free_at, index);
    } else {
      end = lines.leave(std::max(now, threads[index].free_at));
    }
  }
  return end;
}

double BackwardCosts::total() const {
  double sum = std::reduce(closings.begin(), closings.end());
  for (const Item& item : items) {
    sum += item.rest;
    for (const Tile& tile : item.tiles) {
      sum += tile.compute + tile.add;
    }
  }
  for (const Wave& wave : waves) {
    sum += wave.seconds;
  }
  return sum;
}

double makespan(const cpu::BackwardSchedule& schedule, const Team& team,
                const BackwardCosts& costs) {
  double total = 0;
  Span items;
  for (const BackwardCosts::Wave& wave : costs.waves) {
    items = {items.end, wave.end};
    total += BackwardWave(schedule, costs).run(items, team) + wave.seconds;
  }
  return total;
}

}  // namespace flexattn::bench
