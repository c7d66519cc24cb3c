#pragma once

#include "flexattn/execution.h"
#include "plan/backward.h"

namespace flexattn::cpu {

void run_backward(const plan::Problem& problem, const plan::Backward& call,
                  const Execution& execution);

}  // namespace flexattn::cpu
