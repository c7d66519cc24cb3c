#pragma once

// What a layer needs to know of a step's new tokens, beyond what attention's plan holds.

#include <cstdint>
#include <optional>
#include <vector>

#include "core/math.h"
#include "layer/layer.h"

namespace flexattn::layer {

class StepTokens {
 public:
  // Attention has checked `step.batch`. This checks the rest, and reuses its own memory.
  void take(const LayerStep& step, std::int64_t tokens);

  // Each is [tokens].
  Tensor positions() const { return positions_; }
  Tensor rotary_lengths() const { return rotary_lengths_; }

  // Stores the new tokens' keys and values, unless the pages are a cache's that is in another step.
  void write(const KeyValues& pages, const Tensor& k, const Tensor& v,
             const Execution& execution) const;

  // Throws if the step's window or lengths would make this layer differ from its model's.
  void check_fit(const Layer& layer) const;

 private:
  void take_positions(const LayerStep& step);
  void take_lengths(const LayerStep& step);
  void take_slots(const LayerStep& step);

  std::vector<std::int64_t> positions_;
  std::vector<std::int64_t> rotary_lengths_;
  // For each request that has cached keys and no given rotary length, its length before and after.
  std::vector<Span> growths_;
  std::optional<std::int64_t> window_;
  std::int64_t most_keys_ = 0;  // Of any request.
  std::vector<std::int64_t> slots_;
  std::vector<std::int64_t> sorted_slots_;
  std::uint64_t cache_step_ = 0;
};

}  // namespace flexattn::layer
