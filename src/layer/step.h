#pragma once

// What a layer needs to know of a step's new tokens, beyond what attention's plan holds.

#include <cstdint>
#include <vector>

#include "flexattn/layer.h"

namespace flexattn::layer {

class StepTokens {
 public:
  // Attention has checked `step.batch`. This checks the rest, and reuses its own memory.
  void take(const LayerStep& step, std::int64_t tokens);

  // Each is [tokens]. There are no slots without pages.
  Tensor positions() const { return positions_; }
  Tensor slots() const { return slots_; }

  // Whether a cache's batch has the lengths, pages and window that this one had.
  bool has_keys_of(const RaggedBatch& batch, std::int64_t page_size) const;

 private:
  void take_positions(const LayerStep& step);
  void take_slots(const LayerStep& step);

  std::vector<std::int64_t> positions_;
  std::vector<std::int64_t> slots_;
  std::vector<std::int64_t> sorted_slots_;
  std::vector<std::int64_t> keys_;
};

}  // namespace flexattn::layer
