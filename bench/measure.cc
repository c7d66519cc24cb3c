#include "bench/measure.h"

#include <algorithm>
#include <iterator>

#include "bench/ceiling.h"
#include "bench/stopwatch.h"
#include "core/math.h"

namespace flexattn::bench {
namespace {

// With fewer operations per byte than this, memory sets the limit on some server CPU or comes
// close to it. Such work always rotates, so that its method is the same on every machine.
constexpr double kMinComputeIntensity = 64;
// A turn of the workload lasts this long, or one run.
constexpr double kTurnSeconds = 0.05;
// A turn of the ceilings lasts this share of the workload's last turn, or one sample.
constexpr double kCeilingShare = 0.1;

double compute_seconds(const Work& work, const Ceilings& ceilings) {
  return work.flops / ceilings.flops_per_second;
}

double memory_seconds(const Work& work, const Ceilings& ceilings) {
  return static_cast<double>(work.bytes) / ceilings.bytes_per_second;
}

class CeilingPair {
 public:
  CeilingPair(const Work& work, std::int64_t copies, const Execution& execution)
      : compute_(compute_loops(isa_in_use(execution), work.dtype), execution),
        amx_(amx_loops(isa_in_use(execution), work.dtype), execution),
        memory_(work.bytes, copies, execution) {}

  // The best of the samples that fit in that time.
  Ceilings take_turn(double seconds) {
    Ceilings best;
    const Stopwatch watch;
    do {
      best = {std::max(best.flops_per_second, compute_.sample()),
              std::max(best.bytes_per_second, memory_.sample()),
              std::max(best.amx_flops_per_second, amx_.sample())};
    } while (watch.seconds() < seconds);
    return best;
  }

 private:
  ComputeCeiling compute_;
  ComputeCeiling amx_;
  MemoryCeiling memory_;
};

bool must_rotate(const Work& work, const Execution& execution) {
  if (work.warm || work.bytes == 0) {
    return false;
  }
  if (work.flops < kMinComputeIntensity * static_cast<double>(work.bytes)) {
    return true;
  }
  const Ceilings probe = CeilingPair(work, 1, execution).take_turn(0);
  return memory_seconds(work, probe) > compute_seconds(work, probe);
}

template <class Figure>
double median_of(const std::vector<Turn>& turns, const Figure& figure) {
  std::vector<double> values;
  std::ranges::transform(turns, std::back_inserter(values), figure);
  return median(std::move(values));
}

}  // namespace

std::int64_t default_rotation_bytes() {
  static const std::int64_t bytes = std::max(4 * last_level_cache_bytes(), std::int64_t{512} << 20);
  return bytes;
}

double Measurement::seconds() const { return median_of(turns, &Turn::seconds); }

std::optional<Ceilings> Measurement::ceilings() const {
  if (work.bytes == 0) {
    return std::nullopt;
  }
  const auto typical = [&](double Ceilings::* limit) {
    return median_of(turns, [&](const Turn& turn) { return turn.ceilings.*limit; });
  };
  return Ceilings{typical(&Ceilings::flops_per_second), typical(&Ceilings::bytes_per_second),
                  typical(&Ceilings::amx_flops_per_second)};
}

bool Measurement::memory_bound() const {
  const std::optional<Ceilings> typical = ceilings();
  return typical && memory_seconds(work, *typical) > compute_seconds(work, *typical);
}

std::optional<double> Measurement::ceiling_fraction() const {
  if (work.bytes == 0) {
    return std::nullopt;
  }
  return median_of(turns, [&](const Turn& turn) {
    return std::max(compute_seconds(work, turn.ceilings), memory_seconds(work, turn.ceilings)) /
           turn.seconds;
  });
}

std::optional<double> Measurement::amx_fraction() const {
  if (turns.front().ceilings.amx_flops_per_second == 0) {
    return std::nullopt;
  }
  return median_of(turns, [&](const Turn& turn) {
    return std::max(work.flops / turn.ceilings.amx_flops_per_second,
                    memory_seconds(work, turn.ceilings)) /
           turn.seconds;
  });
}

std::int64_t copies_needed(const Work& work, const MeasureOptions& options) {
  return must_rotate(work, options.execution) ? ceil_div(options.rotation_bytes, work.bytes) : 1;
}

Measurement measure(Case& subject, const MeasureOptions& options) {
  Measurement result;
  result.work = subject.work();
  result.copies = copies_needed(result.work, options);
  subject.set_up(result.copies);

  std::optional<CeilingPair> ceilings;
  if (result.work.bytes > 0) {
    ceilings.emplace(result.work, result.copies, options.execution);
    ceilings->take_turn(0);
  }
  const Stopwatch total;
  do {
    const Stopwatch turn;
    std::vector<double> times;
    do {
      const std::int64_t copy = result.runs++ % result.copies;
      times.push_back(seconds_of([&] { subject.run(copy); }));
    } while (turn.seconds() < std::min(kTurnSeconds, options.seconds));
    const Ceilings beside =
        ceilings ? ceilings->take_turn(kCeilingShare * turn.seconds()) : Ceilings();
    result.turns.push_back({median(std::move(times)), beside});
  } while (total.seconds() < options.seconds);
  // The first has the planning and the page faults.
  if (result.turns.size() > 1) {
    result.turns.erase(result.turns.begin());
  }
  result.accuracy = subject.check();
  result.extra_figures = subject.extra_figures();
  return result;
}

}  // namespace flexattn::bench
