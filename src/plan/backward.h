#pragma once

// A backward call after its checks.

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "core/memory.h"
#include "expr/differentiate.h"
#include "flexattn/gradients.h"
#include "plan/checks.h"
#include "plan/problem.h"

namespace flexattn::plan {

// What a backward plan depends on, beside the forward call.
struct BackwardGoal {
  // Whether all requests add to one gradient, as the tensor is broadcast over the batch.
  bool shared_k = false;
  bool shared_v = false;
  // How many keys of each request get a gradient, if that is not its kv_len. The rest get zeros.
  std::int64_t dense_keys = 0;
  std::vector<std::int32_t> learned;  // The score mod's captures that get a gradient, in order.

  bool operator==(const BackwardGoal&) const = default;
};

// Checks the forward call that `problem` and `sizes` describe for a backward one, and fills in
// `goal`.
void describe_backward(Problem& problem, const Sizes& sizes, const Gradients& gradients,
                       BackwardGoal& goal);

// What follows from a goal for the score mod, if there is one. It keeps no table alive.
struct ModGradients {
  ModGradients() = default;
  ModGradients(const Problem& problem, const BackwardGoal& goal);

  expr::Derivative derivative;
  std::vector<std::string> names;  // What errors call each capture's gradient.
};

// One run. Rows without data, and tensors that are not defined, were not given or are not wanted.
struct Backward {
  const BackwardGoal& goal;
  const expr::Derivative& derivative;
  // The forward call's. Its `out` and `lse` are only read.
  Arguments forward = {};
  Rows d_out = {};
  Rows d_lse = {};

  Rows d_q = {};
  Rows d_k = {};
  Rows d_v = {};
  Rows d_sinks = {};
  std::span<const Tensor> d_tables = {};  // One per capture of the score mod.
};

struct BackwardOperands {
  const Tensor& q;
  const KeyValues& kv;
  const Tensor& out;
  const Gradients& gradients;
  const RunOptions& options;
};

// Memory for a run's views of the score mod's tables and their gradients.
struct BackwardViews {
  BackwardViews(Arena& arena, const Problem& problem);

  std::span<expr::Table> tables;
  std::span<Tensor> gradients;
};

// Checks a run's tensors against the plan.
Backward bind_backward(const Problem& problem, const Sizes& sizes, const BackwardGoal& goal,
                       const ModGradients& mod, const BackwardOperands& operands,
                       const BackwardViews& views, Device (*normalized)(Device));

}  // namespace flexattn::plan
