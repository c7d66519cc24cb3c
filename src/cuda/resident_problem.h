#pragma once

// What the forward and the backward kernels both need of a problem: its lists, its mods and its
// program on the GPU, and the kernel parameters that refer to them. All of it needs a guard.

#include <memory>
#include <string>

#include "cuda/compiler.h"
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
  void prepare(const plan::Problem& problem, const Tiling& tiling,
               const expr::Derivative* derivative = nullptr);

  const std::shared_ptr<const ResidentLists>& lists() const { return lists_; }
  // What is the same in every run.
  const kernel::Launch& fixed() const { return fixed_; }
  // The text of both mods' structs, for the source.
  std::string mods_text() const { return score_mod_.text() + mask_mod_.text(); }

  void load(const Source& source) { program_ = compile(source); }
  CUfunction function(std::size_t kernel) const { return program_->function(device_, kernel); }

  // Adds the tensors that both passes use, the scale and the status.
  Parameters bind(const plan::Arguments& arguments) const;

 private:
  int device_ = 0;
  Mod score_mod_;
  Mod mask_mod_;
  std::shared_ptr<const ResidentBlocks> blocks_;
  std::shared_ptr<const ResidentLists> lists_;
  std::shared_ptr<const Program> program_;
  kernel::Launch fixed_ = {};
};

}  // namespace flexattn::cuda
