#pragma once

#include "plan/backend.h"

namespace flexattn::cpu {

// The tuned kernels, for the best instruction set that the CPU has.
const plan::BackendEntry& backend();

}  // namespace flexattn::cpu
