#pragma once

// A plan's score or mask mod on a GPU: its code, and its tables there.

#include <array>
#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "cuda/codegen.h"
#include "cuda/device.h"
#include "plan/problem.h"

namespace flexattn::cuda {

// The value of the generated struct for one run. Keep it until the run's last launch is queued.
class ModArgument {
 public:
  // An entry of cuLaunchKernel's kernelParams.
  void* data() { return bytes_.data(); }

 private:
  friend class Mod;
  ModArgument() = default;

  alignas(8) std::array<std::byte, kMaxModBytes> bytes_;
  std::vector<Buffer> uploads_;
};

class Mod {
 public:
  // `problem` is on a GPU, and stays in place. A mask's snapshot is uploaded here; a block mask's
  // only once per GPU. `derivative` is that of the score mod, or null.
  void prepare(const plan::Problem& problem, ModKind kind,
               const expr::Derivative* derivative = nullptr);

  // See cuda/codegen.h. There is a struct even if the problem has no such mod.
  const std::string& text() const { return code_.text; }
  // If false, kernels need not look for faults.
  bool may_fault() const { return code_.may_fault; }

  // Needs a guard. Tables that are read at call time and lie on the host are uploaded on the run's
  // stream. Otherwise it allocates nothing, unless the stream is being captured.
  ModArgument bind(const plan::Arguments& arguments) const;

 private:
  struct Snapshot;
  static std::shared_ptr<const Snapshot> upload_snapshot(const plan::Problem& problem);

  const plan::Problem* problem_ = nullptr;
  ModKind kind_ = ModKind::score;
  ModCode code_;
  std::shared_ptr<const Buffer> spilled_;
  std::shared_ptr<const Snapshot> snapshot_;
};

}  // namespace flexattn::cuda
