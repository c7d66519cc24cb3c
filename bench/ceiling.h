#pragma once

// The hardware's limits, measured by the threads that run the workload. Each call to sample()
// takes one short measurement, and the best so far is kept.

#include <cstdint>
#include <span>
#include <vector>

#include "bench/ceiling_loops.h"
#include "flexattn/execution.h"
#include "flexattn/tensor.h"

namespace flexattn::bench {

// The instruction set that `execution` runs on. Throws if it names one that this CPU lacks.
Isa isa_in_use(const Execution& execution);
GemmProvider gemm_in_use(const Execution& execution);

class ComputeCeiling {
 public:
  // The best of `loops`, or 0 if there is none.
  ComputeCeiling(std::vector<ComputeLoop> loops, const Execution& execution);

  void sample();
  double flops_per_second() const { return best_; }

 private:
  Execution execution_;
  std::vector<ComputeLoop> loops_;
  double best_ = 0;
};

class MemoryCeiling {
 public:
  // Reads `bytes` at a time, taking `copies` buffers in turn.
  MemoryCeiling(std::int64_t bytes, std::int64_t copies, const Execution& execution);

  void sample();
  double bytes_per_second() const { return best_; }

 private:
  void time_loop(std::size_t loop);

  Execution execution_;
  std::span<const ReadLoop> loops_;
  Tensor buffers_;
  std::int64_t reads_ = 0;
  std::size_t samples_ = 0;
  std::size_t best_loop_ = 0;
  double best_ = 0;
};

}  // namespace flexattn::bench
