#pragma once

#include <cstdint>
#include <optional>

#include "bench/case.h"
#include "flexattn/execution.h"

namespace flexattn::bench {

struct MeasureOptions {
  Execution execution = {};
  double seconds = 1;  // How long to go on timing. There is always at least one run.
  std::int64_t rotation_bytes = std::int64_t{512} << 20;
};

struct Ceilings {
  double flops_per_second = 0;
  double bytes_per_second = 0;
  double amx_flops_per_second = 0;  // 0 if the work cannot use AMX.
};

struct Measurement {
  Work work;
  double seconds = 0;  // Of the fastest run.
  std::int64_t runs = 0;
  std::int64_t copies = 1;
  std::optional<Ceilings> ceilings;
  Accuracy accuracy;
  Fields extra_figures;

  bool memory_bound() const;
  // The time that the slower ceiling needs for the work, over the time taken.
  std::optional<double> ceiling_fraction() const;
  // The same with AMX's ceiling for that of the vectors, if the work can use it.
  std::optional<double> amx_fraction() const;
};

// How many sets of inputs the timed runs rotate through.
std::int64_t copies_needed(const Work& work, const MeasureOptions& options);

// Sets the case up, times it in turn with its ceilings, and checks its result.
Measurement measure(Case& subject, const MeasureOptions& options);

}  // namespace flexattn::bench
