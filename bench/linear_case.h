#pragma once

// One call of `linear` on a frozen weight.

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "bench/case.h"
#include "flexattn/linear.h"

namespace flexattn::bench {

// The weight is drawn as bf16, and x and the output are bf16.
struct LinearProblem {
  std::int64_t rows = 1;
  DType storage = DType::bf16;
  std::int64_t zero_percent = 0;  // Of the weight's 64 x 64 blocks, chosen at random.
  // Multiples of 64.
  std::int64_t out_features = 4096;
  std::int64_t in_features = 4096;
};

// For example "16 x 4096, weight 4096 x 4096, bf16".
std::string to_string(const LinearProblem& problem);

class LinearCase final : public Case {
 public:
  LinearCase(const LinearProblem& problem, const Execution& execution)
      : problem_(problem), execution_(execution) {}

  Fields description() const override;
  Work work() const override;
  void set_up(std::int64_t copies) override;
  void run(std::int64_t copy) override;
  // The relative L2 error of sampled rows, against float64.
  Accuracy check() const override;
  Fields extra_figures() const override;
  NamedTensors tensors() const override;

 private:
  std::int64_t zero_blocks() const;
  Tensor make_weight() const;
  std::vector<std::int64_t> sampled_rows() const;
  // f32 [samples, out_features].
  Tensor reference_rows(const std::vector<std::int64_t>& samples) const;

  LinearProblem problem_;
  Execution execution_;
  Tensor weight_;
  std::vector<FrozenWeight> frozen_;
  double freeze_seconds_ = 0;
  Tensor x_;  // [copies, rows, in_features]
  Tensor out_;
  std::vector<std::byte> workspace_;
};

}  // namespace flexattn::bench
