#pragma once

#include "cache/layer_access.h"
#include "flexattn/kv_cache.h"

namespace flexattn::cache {

// `write_slots` for slots that are known to differ. It allocates nothing, on any thread.
void write_distinct_slots(LayerAccess& access, const KeyValues& pages, const Tensor& slots,
                          const Tensor& k, const Tensor& v, const Execution& execution);

void read_slots(LayerAccess& access, const KeyValues& pages, const Tensor& slots, const Tensor& k,
                const Tensor& v, const Execution& execution);

}  // namespace flexattn::cache
