#pragma once

// The front of calls on ragged batches, with paged or packed keys.

#include "flexattn/attention.h"
#include "plan/checks.h"

namespace flexattn::plan {

// Checks a call and describes it in `problem`, whose memory it reuses.
Sizes describe_ragged(const Tensor& q, const KeyValues& kv, const RaggedBatch& batch,
                      const AttentionOptions& options, Problem& problem);

}  // namespace flexattn::plan
