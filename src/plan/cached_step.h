#pragma once

// Ties a plan over a KvCache's pages to the step that it was made for.

#include <cstdint>

#include "cache/layer_access.h"
#include "plan/problem.h"

namespace flexattn::plan {

class CachedStep {
 public:
  CachedStep() = default;
  // `number` is what `pages.step` gave for the batch that `problem` describes.
  CachedStep(std::uint64_t number, const cache::LayerAccess& pages, const Problem& problem);

  // Checks that a run reads only keys that the current step's sequences hold and have written. They
  // stay so while `pages` lives.
  void start_run(cache::LayerAccess& pages, const Problem& problem) const;

 private:
  std::uint64_t number_ = 0;
  bool known_held_ = false;
};

}  // namespace flexattn::plan
