#include "bench/measure.h"

#include <algorithm>
#include <limits>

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

  void take_turn(double seconds) {
    const Stopwatch watch;
    do {
      compute_.sample();
      memory_.sample();
      amx_.sample();
    } while (watch.seconds() < seconds);
  }

  Ceilings best() const {
    return {compute_.flops_per_second(), memory_.bytes_per_second(), amx_.flops_per_second()};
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
  CeilingPair probe(work, 1, execution);
  probe.take_turn(0);
  return memory_seconds(work, probe.best()) > compute_seconds(work, probe.best());
}

}  // namespace

bool Measurement::memory_bound() const {
  return ceilings && memory_seconds(work, *ceilings) > compute_seconds(work, *ceilings);
}

std::optional<double> Measurement::ceiling_fraction() const {
  if (!ceilings) {
    return std::nullopt;
  }
  return std::max(compute_seconds(work, *ceilings), memory_seconds(work, *ceilings)) / seconds;
}

std::optional<double> Measurement::amx_fraction() const {
  if (!ceilings || ceilings->amx_flops_per_second == 0) {
    return std::nullopt;
  }
  return std::max(work.flops / ceilings->amx_flops_per_second, memory_seconds(work, *ceilings)) /
         seconds;
}

std::int64_t copies_needed(const Work& work, const MeasureOptions& options) {
  return must_rotate(work, options.execution) ? ceil_div(options.rotation_bytes, work.bytes) : 1;
}

Measurement measure(Case& subject, const MeasureOptions& options) {
  Measurement result;
  result.work = subject.work();
  result.seconds = std::numeric_limits<double>::infinity();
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
    do {
      const std::int64_t copy = result.runs++ % result.copies;
      result.seconds = std::min(result.seconds, seconds_of([&] { subject.run(copy); }));
    } while (turn.seconds() < std::min(kTurnSeconds, options.seconds));
    if (ceilings) {
      ceilings->take_turn(kCeilingShare * turn.seconds());
    }
  } while (total.seconds() < options.seconds);

  if (ceilings) {
    result.ceilings = ceilings->best();
  }
  result.accuracy = subject.check();
  result.extra_figures = subject.extra_figures();
  return result;
}

}  // namespace flexattn::bench
