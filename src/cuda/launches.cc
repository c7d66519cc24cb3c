#include "cuda/launches.h"

#include "cuda/device.h"

namespace flexattn::cuda {
namespace {

// The first whose graphs can hold kernels that overlap.
constexpr int kOverlapsInGraphs = 12030;

}  // namespace

Launches::Launches(void* stream, bool overlap)
    : stream_(stream_of(stream)),
      overlap_(overlap && (driver().version >= kOverlapsInGraphs || !is_capturing(stream))) {}

void Launches::add(CUfunction kernel, const Grid& grid, void** parameters) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) {
    return;
  }
  CUlaunchAttribute early = {};
  early.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  early.value.programmaticStreamSerializationAllowed = 1;
  const CUlaunchConfig config = {.gridDimX = static_cast<unsigned>(grid.x),
                                 .gridDimY = static_cast<unsigned>(grid.y),
                                 .gridDimZ = static_cast<unsigned>(grid.z),
                                 .blockDimX = static_cast<unsigned>(grid.threads),
                                 .blockDimY = 1,
                                 .blockDimZ = 1,
                                 .sharedMemBytes = static_cast<unsigned>(grid.shared_bytes),
                                 .hStream = stream_,
                                 .attrs = &early,
                                 .numAttrs = overlap_ && !first_ ? 1U : 0U};
  FLEXATTN_CUDA(cuLaunchKernelEx, &config, kernel, parameters, nullptr);
  first_ = false;
}

}  // namespace flexattn::cuda
