// The backend of a build without CUDA.

#include "cuda/backend.h"

namespace flexattn::cuda {
namespace {

constexpr const char* kReason = "this build has no CUDA backend (-DFLEXATTN_WITH_CUDA=ON adds it)";

}  // namespace

const plan::BackendEntry& backend() {
  static constexpr plan::BackendEntry kEntry = {
      Backend::cuda, [] { return BackendInfo{Backend::cuda, false, kReason}; },
      [](const plan::Problem& /*problem*/, bool /*asked*/) { return kReason; }, nullptr};
  return kEntry;
}

int current_device() { return -1; }

}  // namespace flexattn::cuda
