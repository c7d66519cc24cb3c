#include "bench/simulate.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "bench/makespan.h"
#include "bench/stopwatch.h"
#include "cpu/attention/observer.h"

namespace flexattn::bench {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();
// One disturbed item would pass for the makespan.
constexpr int kFewestRuns = 4;

// Claims any number of threads, and has only the caller's.
class PretendPool final : public ThreadPool {
 public:
  int threads() const override { return claimed; }
  void run(int count, Task task, void* context) override {
    for (int index = 0; index < count; ++index) {
      task(context, index);
    }
  }

  int claimed = 1;
};

// The best times of one plan.
struct Timings {
  int threads = 1;
  int threads_used = 0;
  std::int64_t runs = 0;
  plan::Schedule schedule = {};
  Costs costs = {};
  double planning = kNever;
  Accuracy accuracy = {};
};

// Charges each piece the time since the last one ended.
class Timer final : public cpu::RunObserver {
 public:
  explicit Timer(Timings& timings) : timings_(timings) {}

  // The first item also waits for the kernel's code and the queries. In a team all threads do, so
  // it must not always be the same item.
  std::int64_t start(const plan::Schedule& schedule, int threads) override {
    charge(timings_.planning);
    if (timings_.runs++ == 0) {
      timings_.threads_used = threads;
      timings_.schedule = schedule;
      timings_.costs = {std::vector(schedule.items().size(), kNever),
                        std::vector(schedule.trees().nodes().size(), kNever)};
    }
    last_ = watch_.seconds();
    return timings_.runs % 2 * (schedule.turns() / 2);
  }
  void item_done(std::int64_t item) override { charge(timings_.costs.items[item]); }
  void node_done(std::int64_t node) override { charge(timings_.costs.nodes[node]); }

 private:
  void charge(double& best) {
    const double now = watch_.seconds();
    best = std::min(best, now - std::exchange(last_, now));
  }

  Timings& timings_;
  Stopwatch watch_;
  double last_ = 0;
};

}  // namespace

bool can_simulate(const Workload& workload) {
  return workload.group == "prefill" || workload.group == "serving" || workload.group == "custom";
}

std::vector<Simulation> simulate(const Workload& workload, std::span<const int> threads,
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
  const auto run = [&](Timings& timings) {
    pool.claimed = timings.threads;
    Timer timer(timings);
    subject->run(runs++ % copies);
  };
  for (Timings& timings : std::span(plans).subspan(1)) {
    run(timings);
    timings.accuracy = subject->check();
  }
  const Stopwatch total;
  for (int round = 0; round < kFewestRuns || total.seconds() < options.seconds; ++round) {
    std::ranges::for_each(plans, run);
  }

  std::vector<Simulation> results;
  for (const Timings& timings : std::span(plans).subspan(1)) {
    results.push_back({.threads = timings.threads,
                       .threads_used = timings.threads_used,
                       .items = std::ssize(timings.costs.items),
                       .work = timings.costs.total(),
                       .makespan = makespan(timings.schedule, timings.threads_used, timings.costs),
                       .growth = timings.costs.total() / plans.front().costs.total(),
                       .planning = timings.planning,
                       .accuracy = timings.accuracy});
  }
  return results;
}

}  // namespace flexattn::bench
