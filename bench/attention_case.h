#pragma once

// One call of `attention` on plain tensors.

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "bench/case.h"
#include "bench/selection.h"
#include "bench/visible.h"
#include "flexattn/attention.h"

namespace flexattn::bench {

struct AttentionProblem {
  Shape shape = {};
  std::string mask = {};   // Empty for none.
  std::string score = {};  // Empty for none.
  std::function<std::vector<Captured>()> tables = {};
  DType dtype = DType::bf16;
  Products products = Products::exact;
  std::optional<std::int64_t> v_dim = {};  // The default is shape.dim.
  std::int64_t q_block = 128;
  std::int64_t kv_block = 128;
  std::int64_t q_offset = 0;
  bool length_major = false;  // Memory order [batch, length, heads, dim].
  Selecting selecting = {};
  bool warm = false;  // See Work::warm.
};

// For example "1, 32/8, 2048 x 2048, 128, bf16; q >= kv".
std::string to_string(const AttentionProblem& problem);

class AttentionCase final : public Case {
 public:
  AttentionCase(AttentionProblem problem, const Execution& execution);

  Fields description() const override;
  Work work() const override;
  void set_up(std::int64_t copies) override;
  void run(std::int64_t copy) override;
  // The relative L2 error of sampled rows, against the float64 reference.
  Accuracy check() const override;
  Fields extra_figures() const override;
  NamedTensors tensors() const override;

  const AttentionOptions& options() const { return options_; }
  const std::vector<Captured>& tables() const { return tables_; }
  // Q, K and V of the first copy.
  std::vector<Tensor> inputs() const { return {q_.select(0, 0), k_.select(0, 0), v_.select(0, 0)}; }
  const Tensor& output() const { return out_; }

 private:
  BlockMask build_mask() const;
  void require_room(std::int64_t copies) const;
  // Each sample is `head * q_len + query`, and stands for that row of every batch entry.
  std::vector<std::int64_t> sampled_rows() const;
  // f32 [batch, samples, v_dim].
  Tensor reference_rows(const std::vector<std::int64_t>& samples) const;

  AttentionProblem problem_;
  std::int64_t v_dim_;
  std::vector<Captured> tables_;
  MaskMod mask_mod_;
  AttentionOptions options_;
  Visible visible_;
  Tensor q_, k_, v_;  // [copies, batch, heads, length, dim]
  Tensor out_;
  std::vector<Tensor> selections_;
  std::int64_t runs_ = 0;
};

}  // namespace flexattn::bench
