#pragma once

// The collective calls behind Group's methods.

#include "mpi/channel.h"
#include "mpi/checks.h"

namespace flexattn::mpi {

Counters decode_dense(Channel& channel, const Call& call, const Ranges& keys);
Counters decode_ragged(Channel& channel, const Call& call, const RaggedBatch& batch,
                       const std::vector<Ranges>& keys);
Counters prefill_ring(Channel& channel, const Call& call, const Shard& shard);

}  // namespace flexattn::mpi
