#pragma once

// The front of calls on [batch, heads, length, dim] tensors.

#include <span>

#include "flexattn/attention.h"
#include "plan/problem.h"

namespace flexattn::plan {

// The sizes that every run must have.
struct DenseSizes {
  Dims q;
  Dims k;
  Dims v;
};

// Checks a call and describes it in `problem`, whose memory it reuses.
DenseSizes describe_dense(const Tensor& q, const Tensor& k, const Tensor& v,
                          const AttentionOptions& options, Problem& problem);

// Checks a run's tensors against the plan. `tables` has room for the score mod's.
Arguments bind_dense(const Problem& problem, const DenseSizes& sizes, const Tensor& q,
                     const Tensor& k, const Tensor& v, const Tensor& out, const RunOptions& options,
                     std::span<expr::Table> tables);

}  // namespace flexattn::plan
