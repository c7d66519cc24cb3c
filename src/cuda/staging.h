#pragma once

// Runs a problem on host tensors on a GPU, by way of copies.

#include "plan/backend.h"
#include "plan/backward.h"

namespace flexattn::cuda {

// Describes in `staged` the same call on copies of its tensors on GPU `device`. It borrows from
// `host`, which stays in place.
void stage_problem(const plan::Problem& host, int device, plan::Problem& staged);

// Uploads the rows that the call reads, runs `kernels`, which are prepared for `staged`, and copies
// the results' elements back, unless a mod faults. Needs a guard.
void run_staged(const plan::Problem& host, const plan::Problem& staged,
                const plan::Executor& kernels, const plan::Arguments& arguments);

// The same for the backward pass.
void run_staged_backward(const plan::Problem& host, const plan::Problem& staged,
                         const plan::Backward& call, CudaKernel wanted);

}  // namespace flexattn::cuda
