#pragma once

// What the forward and the backward kernels both need of a problem: its lists, its mods and its
// program on the GPU, and the kernel parameters that refer to them. All of it needs a guard.

#include <memory>
#include <optional>

#include "cuda/kernels.h"
#include "cuda/late_faults.h"
#include "cuda/mod.h"
#include "cuda/resident.h"

namespace flexattn::cuda {

// Of one run. Keep them until its last launch is queued.
struct Parameters {
  kernel::Launch launch;
  ModArgument score_mod;
  ModArgument mask_mod;
};

class ResidentProblem {
 public:
  // `problem` is on a GPU, and stays in place. `derivative` is that of the score mod, or null.
  void prepare(const plan::Problem& problem, const expr::Derivative* derivative = nullptr);
  // After that, and before lists(), fixed() and bind().
  void list(const plan::Problem& problem, const Tiling& tiling);

  const std::shared_ptr<const ResidentLists>& lists() const { return lists_; }
  // What is the same in every run.
  const kernel::Launch& fixed() const { return fixed_; }
  ModsSource mods() const {
    return {score_mod_.text() + mask_mod_.text(), score_mod_.may_fault(), mask_mod_.may_fault()};
  }
  bool mask_may_fault() const { return mask_mod_.may_fault(); }

  void load(const Source& source) { program_ = compile(source); }
  CUfunction function(std::size_t kernel) const { return program_->function(device_, kernel); }

  // Adds the tensors that both passes use, the scale, dropout, and where faults are reported.
  Parameters bind(const plan::Arguments& arguments) const;

 private:
  int device_ = 0;
  Mod score_mod_;
  Mod mask_mod_;
  std::optional<LateFaults> late_faults_;  // If a mod may fault.
  std::shared_ptr<const ResidentBlocks> blocks_;
  std::shared_ptr<const ResidentLists> lists_;
  std::shared_ptr<const Program> program_;
  kernel::Launch fixed_ = {};
};

}  // namespace flexattn::cuda
