#pragma once

// A backward call after its checks.

#include <cstdint>
#include <vector>

#include "expr/differentiate.h"
#include "flexattn/gradients.h"
#include "plan/checks.h"
#include "plan/problem.h"

namespace flexattn::plan {

// Rows without data, and tensors that are not defined, were not given or are not wanted.
struct Backward {
  // The forward call's. Its `out` and `lse` are only read.
  Arguments forward;
  Rows d_out;
  Rows d_lse;

  Rows d_q;
  Rows d_k;
  Rows d_v;
  Rows d_sinks;
  std::vector<Tensor> d_tables;  // One per capture of the score mod.

  // Whether all requests add to one gradient, as the tensor is broadcast over the batch.
  bool shared_k = false;
  bool shared_v = false;
  // How many keys of each request get a gradient, if that is not its kv_len. The rest get zeros.
  std::int64_t dense_keys = 0;

  expr::Derivative derivative;      // If there is a score mod.
  std::vector<expr::Table> tables;  // What `forward.score_tables` views.
};

// Checks a backward call of the forward call that `problem` and `sizes` describe.
Backward bind_backward(const Problem& problem, const Sizes& sizes, const Tensor& q,
                       const KeyValues& kv, const Tensor& out, const Gradients& gradients,
                       const AttentionOptions& options, Device (*normalized)(Device));

}  // namespace flexattn::plan
