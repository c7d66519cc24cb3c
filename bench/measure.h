#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "bench/case.h"
#include "flexattn/execution.h"

namespace flexattn::bench {

// Four times the last-level caches, and at least 512 MiB.
std::int64_t default_rotation_bytes();

struct MeasureOptions {
  Execution execution = {};
  double seconds = 1;  // How long to go on timing. There is always at least one run.
  std::int64_t rotation_bytes = default_rotation_bytes();
};

struct Ceilings {
  double flops_per_second = 0;
  double bytes_per_second = 0;
  double amx_flops_per_second = 0;  // 0 if the work cannot use AMX.
};

// The median time of some runs, and the ceilings right after them.
struct Turn {
  double seconds = 0;
  Ceilings ceilings = {};
};

struct Measurement {
  Work work;
  std::vector<Turn> turns;  // At least one.
  std::int64_t runs = 0;
  std::int64_t copies = 1;
  Accuracy accuracy;
  Fields extra_figures;

  // These are medians over the turns. Work without bytes has no ceilings.
  double seconds() const;
  std::optional<Ceilings> ceilings() const;
  bool memory_bound() const;
  // The time that a turn's slower ceiling needs for the work, over the time taken in that turn.
  std::optional<double> ceiling_fraction() const;
  // The same with AMX's ceiling for that of the vectors, if the work can use it.
  std::optional<double> amx_fraction() const;
};

// How many sets of inputs the timed runs rotate through.
std::int64_t copies_needed(const Work& work, const MeasureOptions& options);

// Sets the case up, times it in turn with its ceilings, and checks its result.
Measurement measure(Case& subject, const MeasureOptions& options);

}  // namespace flexattn::bench
