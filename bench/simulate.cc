#include "bench/simulate.h"

#include <atomic>
#include <numeric>
#include <utility>

#include "bench/makespan.h"
#include "bench/stopwatch.h"
#include "core/threads.h"
#include "cpu/attention/observer.h"
#include "dispatch/recent_plans.h"

namespace flexattn::bench {
namespace {

constexpr int kFewestRuns = 5;

// Claims any number of threads. It has only the caller's, unless they are `real`.
class PretendPool final : public ThreadPool {
 public:
  int threads() const override { return claimed; }
  void run(int count, Task task, void* context) override {
    if (real) {
      run_tasks(nullptr, claimed, count, task, context);
      return;
    }
    for (int index = 0; index < count; ++index) {
      task(context, index);
    }
  }

  int claimed = 1;
  bool real = false;
};

// The delays between two real threads, which are awake. They pass a counter to and fro.
Team measure_delays() {
  constexpr Team kUsual{.hop = 100e-9, .wake = 500e-9};
  constexpr int kPasses = 64;
  struct Rally {
    alignas(kCacheLine) std::atomic<int> passes = 0;
    alignas(kCacheLine) Stopwatch watch;
    double woken = 0;
    double done = 0;
  };
  const ThreadPool::Task play = [](void* context, int index) noexcept {
    Rally& rally = *static_cast<Rally*>(context);
    for (int turn = 1 - index; turn <= kPasses + 1; turn += 2) {
      int seen = turn;
      for (int tries = 0; !rally.passes.compare_exchange_weak(seen, turn + 1); seen = turn) {
        if (++tries > 100000) {
          return;
        }
      }
      if (turn == 1 || turn == kPasses + 1) {
        (turn == 1 ? rally.woken : rally.done) = rally.watch.seconds();
      }
    }
  };
  std::vector<double> hops;
  std::vector<double> wakes;
  for (int sample = 0; sample < 300 && thread_count({}) > 1; ++sample) {
    Rally rally;
    run_tasks(nullptr, 2, 2, play, &rally);
    if (rally.done > 0) {
      hops.push_back((rally.done - rally.woken) / kPasses);
      wakes.push_back(rally.woken);
    }
  }
  return hops.empty() ? kUsual : Team{.hop = median(hops), .wake = median(wakes)};
}

// Something that has just ended. A plan's runs on one thread all have the same, in the same order.
struct Piece {
  enum class Kind : std::uint8_t { serial, item, node, tile, addition, closing, wave };

  Kind kind;
  std::int64_t which;
  std::vector<double> seconds = {};
};

struct Timings {
  int threads = 1;
  int threads_used = 1;
  std::optional<plan::Schedule> forward = {};
  std::optional<cpu::BackwardSchedule> backward = {};
  std::vector<Piece> pieces = {};
  std::vector<double> real = {};
  Accuracy accuracy = {};
};

// Charges each piece the time since the last one ended.
class Timer final : public cpu::RunObserver {
 public:
  explicit Timer(Timings& timings) : timings_(timings) {}

  void start(const plan::Schedule& schedule, int threads) override {
    begin(timings_.forward, schedule, threads);
  }
  void start(const cpu::BackwardSchedule& schedule, int threads) override {
    begin(timings_.backward, schedule, threads);
  }
  void item_done(std::int64_t item) override { charge(Piece::Kind::item, item); }
  void node_done(std::int64_t node) override { charge(Piece::Kind::node, node); }
  void tile_ready(std::int64_t key) override { charge(Piece::Kind::tile, key); }
  void tile_added() override { charge(Piece::Kind::addition); }
  void group_closed() override { charge(Piece::Kind::closing); }
  void wave_done() override { charge(Piece::Kind::wave); }

  void charge(Piece::Kind kind, std::int64_t which = 0) {
    const double seconds = watch_.seconds() - last_;
    if (next_ == timings_.pieces.size()) {
      timings_.pieces.push_back({kind, which});
    }
    timings_.pieces[next_++].seconds.push_back(seconds);
    last_ = watch_.seconds();
  }

 private:
  template <class Schedule>
  void begin(std::optional<Schedule>& kept, const Schedule& schedule, int threads) {
    charge(Piece::Kind::serial);
    if (!kept) {
      kept = schedule;
      timings_.threads_used = threads;
      last_ = watch_.seconds();
    }
  }

  Timings& timings_;
  std::size_t next_ = 0;
  Stopwatch watch_;
  double last_ = 0;
};

Costs forward_costs(const plan::Schedule& schedule, std::span<const Piece> pieces) {
  Costs costs{std::vector<double>(schedule.items().size()),
              std::vector<double>(schedule.trees().nodes().size())};
  for (const Piece& piece : pieces) {
    if (piece.kind != Piece::Kind::serial) {
      (piece.kind == Piece::Kind::item ? costs.items : costs.nodes)[piece.which] =
          median(piece.seconds);
    }
  }
  return costs;
}

BackwardCosts backward_costs(const cpu::BackwardSchedule& schedule, std::span<const Piece> pieces) {
  BackwardCosts costs{{}, std::vector<double>(schedule.groups().size()), {}};
  std::vector<BackwardCosts::Tile> tiles;
  for (const Piece& piece : pieces) {
    const double seconds = median(piece.seconds);
    if (piece.kind == Piece::Kind::tile) {
      tiles.push_back({piece.which, seconds});
    } else if (piece.kind == Piece::Kind::addition) {
      tiles.back().add = seconds;
    } else if (piece.kind == Piece::Kind::item) {
      costs.items.push_back({std::exchange(tiles, {}), seconds});
    } else if (piece.kind == Piece::Kind::closing) {
      costs.closings[schedule.items()[costs.items.size() - 1].groups.begin] = seconds;
    } else if (piece.kind == Piece::Kind::wave) {
      costs.waves.push_back({std::ssize(costs.items), seconds});
    }
  }
  return costs;
}

Simulation replay(const Timings& timings, Team team) {
  team.threads = timings.threads_used;
  Simulation result{.threads = timings.threads,
                    .threads_used = timings.threads_used,
                    .accuracy = timings.accuracy};
  for (const Piece& piece : timings.pieces) {
    result.serial += piece.kind == Piece::Kind::serial ? median(piece.seconds) : 0;
  }
  const auto take = [&](const auto& schedule, const auto& costs) {
    result.items = std::ssize(costs.items);
    result.work = costs.total();
    result.makespan = makespan(schedule, team, costs);
  };
  if (timings.forward) {
    take(*timings.forward, forward_costs(*timings.forward, timings.pieces));
  } else if (timings.backward) {
    take(*timings.backward, backward_costs(*timings.backward, timings.pieces));
  }
  if (!timings.real.empty()) {
    result.measured = median(timings.real);
  }
  return result;
}

}  // namespace

bool can_simulate(const Workload& workload) {
  return workload.group != "weights" && workload.group != "masks" && workload.group != "memory" &&
         workload.group != "gpu";
}

std::vector<Simulation> simulate(const Workload& workload, std::span<const int> threads,
                                 std::span<const double> bandwidths,
                                 const MeasureOptions& options) {
  PretendPool pool;
  MeasureOptions alone = options;
  alone.execution.threads = 0;
  alone.execution.pool = &pool;
  const std::unique_ptr<Case> subject = workload.make_case(alone.execution);
  const std::int64_t copies = copies_needed(subject->work(), alone);
  subject->set_up(copies);

  std::vector<Timings> plans(1);
  for (const int count : threads) {
    plans.push_back({.threads = count});
  }
  std::int64_t runs = 0;
  const auto run = [&](int count, bool real) {
    pool.claimed = count;
    pool.real = real;
    dispatch::forget_recent_plans();
    subject->run(runs++ % copies);
  };
  const auto take_turn = [&](Timings& timings) {
    {
      Timer timer(timings);
      run(timings.threads, false);
      timer.charge(Piece::Kind::serial);
    }
    if (timings.threads > 1 && timings.threads <= thread_count({})) {
      run(timings.threads, true);  // It wakes the threads.
      timings.real.push_back(seconds_of([&] { run(timings.threads, true); }));
    }
  };
  for (Timings& timings : std::span(plans).subspan(1)) {
    run(timings.threads, false);
    timings.accuracy = subject->check();
  }
  const Stopwatch total;
  for (int round = 0; round < kFewestRuns || total.seconds() < options.seconds; ++round) {
    std::ranges::for_each(plans, take_turn);
  }

  const Team delays = measure_delays();
  std::vector<Simulation> results;
  for (const Timings& timings : std::span(plans).subspan(1)) {
    Simulation& result = results.emplace_back(replay(timings, delays));
    result.alone = replay(plans.front(), delays).seconds();
    result.hop = delays.hop;
    result.reading = static_cast<double>(subject->work().bytes) /
                     std::reduce(bandwidths.begin(), bandwidths.end());
  }
  return results;
}

}  // namespace flexattn::bench
