#pragma once

// One call of BlockMask::create.

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "bench/case.h"
#include "flexattn/block_mask.h"

namespace flexattn::bench {

// A square mask with the default blocks, shared by all batch entries and heads.
struct MaskProblem {
  std::int64_t length = 0;
  std::string mask = {};
  std::function<std::vector<Captured>(std::int64_t length)> tables = {};
  // If not 0, the mask is also built at this length, to show how its time grows.
  std::int64_t shorter_length = 0;
};

std::string to_string(const MaskProblem& problem);

// The share of sampled blocks whose kind is not what evaluating `mod` on each of their pairs gives.
// The samples are the blocks on both sides of each change of kind in some rows, and random ones.
double wrong_block_share(const BlockMask& mask, const MaskMod& mod, const Execution& execution);

class MaskCase final : public Case {
 public:
  MaskCase(MaskProblem problem, const Execution& execution);

  Fields description() const override;
  Work work() const override { return {}; }
  void set_up(std::int64_t copies) override;
  void run(std::int64_t copy) override;
  Accuracy check() const override;
  Fields extra_figures() const override;
  NamedTensors tensors() const override;

 private:
  BlockMask build(const MaskMod& mod, std::int64_t length) const;

  MaskProblem problem_;
  Execution execution_;
  std::vector<Captured> tables_;
  MaskMod mod_;
  BlockMask mask_;
};

}  // namespace flexattn::bench
