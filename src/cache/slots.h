#pragma once

#include "flexattn/kv_cache.h"

namespace flexattn::cache {

// `write_slots` for slots that are known to differ. It allocates nothing, on any thread.
void write_distinct_slots(const KeyValues& pages, const Tensor& slots, const Tensor& k,
                          const Tensor& v, const Execution& execution);

}  // namespace flexattn::cache
