#pragma once

// An attention case on a GPU.

#include <memory>

#include "bench/case.h"

namespace flexattn::bench {

// Gives a case that keeps `host`'s inputs on the current GPU, and whose runs are a plan's, waited
// for. It has no ceiling. Throws unsupported without a GPU, or if `host` is no AttentionCase.
std::unique_ptr<Case> on_gpu(std::unique_ptr<Case> host);

}  // namespace flexattn::bench
