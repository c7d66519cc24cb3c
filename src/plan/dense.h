#pragma once

// The front of calls on [batch, heads, length, dim] tensors.

#include "flexattn/attention.h"
#include "plan/checks.h"

namespace flexattn::plan {

// Checks a call and describes it in `problem`, whose memory it reuses.
Sizes describe_dense(const Tensor& q, const Tensor& k, const Tensor& v,
                     const AttentionOptions& options, Problem& problem);

}  // namespace flexattn::plan
