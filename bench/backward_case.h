#pragma once

// One call of `attention_backward`, for the gradients of Q, K, V and the score mod's tables.

#include <cstdint>

#include "bench/attention_case.h"
#include "core/math.h"
#include "flexattn/gradients.h"

namespace flexattn::bench {

// The first dimension of each of the score mod's tables must be the head.
class BackwardCase final : public Case {
 public:
  BackwardCase(const AttentionProblem& problem, const Execution& execution);

  Fields description() const override;
  // Five products for the forward pass's two.
  Work work() const override;
  void set_up(std::int64_t copies) override;
  void run(std::int64_t copy) override;
  // The largest relative L2 error among the gradients of the last KV head and its query heads,
  // against the float64 reference.
  Accuracy check() const override;
  Fields extra_figures() const override { return {}; }
  NamedTensors tensors() const override;

 private:
  Span checked_heads() const;
  Gradients reference_gradients() const;

  AttentionCase forward_;
  AttentionOptions options_;
  Tensor q_, k_, v_;
  Gradients gradients_;
};

}  // namespace flexattn::bench
