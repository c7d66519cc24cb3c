#pragma once

// One decode step of one request through a whole bf16 attention layer, with its planning.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "bench/case.h"
#include "flexattn/layer.h"

namespace flexattn::bench {

struct LayerProblem {
  std::int64_t width = 1;
  std::int64_t heads = 1;  // Of queries and of keys.
  std::int64_t dim = 2;
  std::int64_t cached_keys = 0;  // Before the new token's.
  std::int64_t mask_block = 64;  // Of the causal block mask.
};

std::string to_string(const LayerProblem& problem);

class LayerCase final : public Case {
 public:
  LayerCase(const LayerProblem& problem, const Execution& execution)
      : problem_(problem), execution_(execution) {}

  Fields description() const override;
  Work work() const override;
  void set_up(std::int64_t copies) override;
  void run(std::int64_t copy) override;
  // The relative L2 error of the whole output against float64, which rounds to bf16 where the
  // layer stores a value: the queries, the cache and attention's output.
  Accuracy check() const override;
  Fields extra_figures() const override { return {}; }
  NamedTensors tensors() const override;

 private:
  std::int64_t heads_width() const { return problem_.heads * problem_.dim; }
  std::vector<double> expected() const;

  LayerProblem problem_;
  Execution execution_;
  Tensor qkv_;  // The originals of the weights and of the cached keys, for the check.
  Tensor output_;
  Tensor k_;
  Tensor v_;
  std::vector<AttentionLayer> layers_;  // One for each copy, with a layer of the cache.
  std::optional<KvCache> cache_;
  LayerPlan plan_;
  Tensor x_;
  Tensor out_;
};

}  // namespace flexattn::bench
