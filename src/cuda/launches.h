#pragma once

// Queues the kernels of one call.

#include <cstdint>

#include "cuda/driver.h"

namespace flexattn::cuda {

struct Grid {
  std::int64_t x = 1;
  std::int64_t y = 1;
  std::int64_t z = 1;
  int threads = 0;
  int shared_bytes = 0;
};

// Needs a guard. Nothing else may be queued on the stream between its kernels.
class Launches {
 public:
  // If they `overlap`, each kernel but the first may start before the last has ended, and waits for
  // it by itself: see templates/cuda/barriers.cuh.
  Launches(void* stream, bool overlap);

  // Does nothing if the grid is empty.
  void add(CUfunction kernel, const Grid& grid, void** parameters);

 private:
  CUstream stream_;
  bool overlap_;
  bool first_ = true;
};

}  // namespace flexattn::cuda
