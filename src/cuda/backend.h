#pragma once

// All that the rest of the library sees of CUDA. It includes no CUDA header, and a build without
// the backend defines it too.

#include "plan/backend.h"

namespace flexattn::cuda {

// Its executor wraps make_executor() of cuda/executor.h, which launches the kernels. That one sees
// only problems on a GPU with a definite index. Its prepare() and run() are called inside that
// GPU's guard; run() gets workspace_bytes() of the GPU's memory, aligned to kDeviceAlignment, and a
// status that is null or already zeroed on the stream.
const plan::BackendEntry& backend();

// The index of the calling thread's current GPU, or -1 if there is no driver with one.
int current_device();

}  // namespace flexattn::cuda
