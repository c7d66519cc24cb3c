#pragma once

// What a plan's kernels read beside its tensors and tables, in a GPU's memory.

#include <memory>

#include "cuda/device.h"
#include "cuda/key_lists.h"
#include "cuda/work_lists.h"

namespace flexattn::cuda {

// A block mask's runs.
struct ResidentBlocks {
  Buffer memory;
  const int* starts = nullptr;
  const kernel::Run* runs = nullptr;
  std::int64_t serial = 0;  // No two have the same.
};

// Uploads them once for each GPU. The mask owns the copy. Null without a block mask.
std::shared_ptr<const ResidentBlocks> resident_blocks(const plan::Problem& problem);

struct ResidentLists {
  Buffer memory;
  kernel::Launch launch = {};  // With the addresses of the lists, and nothing else.
  WorkCounts counts;
};

// Recent lists are cached, so a call like an earlier one uploads nothing, and dropping its plan
// frees nothing and waits for nothing.
std::shared_ptr<const ResidentLists> resident_lists(const plan::Problem& problem,
                                                    const Tiling& tiling,
                                                    const ResidentBlocks* blocks);

struct ResidentKeyLists {
  Buffer memory;
  kernel::KeyLists lists = {};
  std::int64_t works = 0;
  std::int64_t most_segments = 0;
};

// `by_queries` has the tiling, and keeps them for as long as it lives.
std::shared_ptr<const ResidentKeyLists> resident_key_lists(
    const plan::Problem& problem, const Tiling& tiling,
    const std::shared_ptr<const ResidentLists>& by_queries, KeyCover cover);

// For what a CUDA graph refers to, since nothing tells when the graph is gone.
void keep_for_good(std::shared_ptr<const void> object);

}  // namespace flexattn::cuda
