#pragma once

// The backward pass on a GPU.

#include "flexattn/execution.h"
#include "plan/backward.h"

namespace flexattn::cuda {

// Queues it on the call's stream. Its tensors are on the problem's GPU, and its status is cleared.
// Needs a guard.
void run_backward(const plan::Problem& problem, const plan::Backward& call, CudaKernel wanted);

}  // namespace flexattn::cuda
