#pragma once

// The faults of runs that have no status. Such a run has returned before its kernels find one, so
// they leave it in a word of the host's memory, where a later call on that GPU finds it without
// waiting.

#include <memory>

#include "plan/status.h"
#include "templates/cuda/launch.cuh"

namespace flexattn::cuda {

// Of a problem whose mods may fault. Both functions need a guard.
class LateFaults {
 public:
  explicit LateFaults(const plan::Problem& problem);

  // Tells one run's kernels where to report. It allocates nothing, unless the run is `captured`.
  void watch(kernel::Launch& launch, bool captured) const;

 private:
  int device_;
  std::shared_ptr<const plan::FaultMessages> messages_;
};

// Throws mod_fault if a run on this GPU has left a fault that no call has thrown. Needs a guard.
void throw_late_fault(int device);

}  // namespace flexattn::cuda
