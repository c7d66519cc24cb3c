#pragma once

#include "plan/backend.h"

namespace flexattn::reference {

// Attention as its definition reads: float64, one query at a time, every mod evaluated at every
// position. It shares no schedule, range analysis or kernel with the backends that it checks.
const plan::BackendEntry& backend();

}  // namespace flexattn::reference
