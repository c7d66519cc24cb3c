#pragma once

// Freezing a model: the time for its largest weight, and the resident memory for all of them.

#include <cstdint>
#include <string>
#include <vector>

#include "bench/case.h"
#include "flexattn/linear.h"

namespace flexattn::bench {

// bf16 weights.
struct FreezeProblem {
  std::vector<Dims> layer;  // The sizes of one layer's weights.
  std::int64_t layers = 0;
};

std::string to_string(const FreezeProblem& problem);

class FreezeCase final : public Case {
 public:
  FreezeCase(FreezeProblem problem, const Execution& execution);

  Fields description() const override;
  Work work() const override { return {}; }
  void set_up(std::int64_t copies) override;
  void run(std::int64_t copy) override;
  Accuracy check() const override;
  Fields extra_figures() const override;
  NamedTensors tensors() const override { return {{"weight", largest_}}; }

 private:
  FreezeProblem problem_;
  Execution execution_;
  Tensor largest_;
  FrozenWeight frozen_;
};

}  // namespace flexattn::bench
