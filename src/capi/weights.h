#pragma once

#include "flexattn/c/weights.h"
#include "flexattn/linear.h"

namespace flexattn::capi {

// NULL gives the defaults.
FreezeOptions to_freeze_options(const flexattn_freeze_options* options);

}  // namespace flexattn::capi
