#pragma once

// Lists a problem's tiles by their keys, for the kernel that makes dK and dV. It needs no GPU.

#include <cstdint>
#include <vector>

#include "cuda/work_lists.h"
#include "templates/cuda/backward_launch.cuh"

namespace flexattn::cuda {

// Which keys get a gradient.
struct KeyCover {
  std::int64_t least_keys = 0;  // Of each request, even if it has fewer.
  bool shared = false;          // All requests add to the same.
};

struct KeyWorkLists {
  std::vector<kernel::KeyWork> works;  // In the order in which they should start.
  std::vector<kernel::KeyPlanes> planes;
  std::vector<int> starts = {0};
  std::vector<kernel::QueryStretch> stretches;
  std::int64_t most_segments = 0;  // Of one work.
};

// `by_queries` has the tiling, which is a backward one. Throws limit_exceeded as list_work does.
KeyWorkLists list_key_work(const plan::Problem& problem, const Tiling& tiling,
                           const WorkLists& by_queries, KeyCover cover);

}  // namespace flexattn::cuda
