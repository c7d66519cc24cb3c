#pragma once

// The hardware's limits, measured by the threads that run the workload. Each call to sample()
// takes one short measurement.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "bench/ceiling_loops.h"
#include "flexattn/execution.h"

namespace flexattn::bench {

// The instruction set that `execution` runs on. Throws if it names one that this CPU lacks.
Isa isa_in_use(const Execution& execution);
GemmProvider gemm_in_use(const Execution& execution);

// Of all the machine's last-level caches together, or 0 if the system does not say.
std::int64_t last_level_cache_bytes();

class ComputeCeiling {
 public:
  // The best of `loops`, or 0 if there is none.
  ComputeCeiling(std::vector<ComputeLoop> loops, const Execution& execution);

  // Operations per second.
  double sample() const;

 private:
  Execution execution_;
  std::vector<ComputeLoop> loops_;
};

class MemoryCeiling {
 public:
  // Reads `bytes` at a time, taking `copies` buffers in turn. They lie in huge pages, as frozen
  // weights and caches do.
  MemoryCeiling(std::int64_t bytes, std::int64_t copies, const Execution& execution);

  // Bytes per second.
  double sample();

 private:
  double time_loop(std::size_t loop);

  Execution execution_;
  std::span<const ReadLoop> loops_;
  std::int64_t lines_;  // Of one buffer.
  std::int64_t copies_;
  std::shared_ptr<std::byte> buffers_;
  std::int64_t reads_ = 0;
  std::size_t samples_ = 0;
  std::vector<double> best_rates_;  // For each loop.
};

}  // namespace flexattn::bench
