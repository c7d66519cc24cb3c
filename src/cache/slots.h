#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "cache/layer_access.h"
#include "flexattn/kv_cache.h"

namespace flexattn::cache {

// Sorts `slots`, and returns one that they hold twice. -1, which is no slot, may repeat.
std::optional<std::int64_t> repeated_slot(std::span<std::int64_t> slots);

// `write_slots` for slots that are known to differ. It allocates nothing, on any thread.
void write_distinct_slots(LayerAccess& access, const KeyValues& pages, const Tensor& slots,
                          const Tensor& k, const Tensor& v, const Execution& execution);

void read_slots(LayerAccess& access, const KeyValues& pages, const Tensor& slots, const Tensor& k,
                const Tensor& v, const Execution& execution);

}  // namespace flexattn::cache
