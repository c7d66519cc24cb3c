#pragma once

// NVRTC, loaded at run time.

#include <string>

#include "cuda/compiler.h"

namespace flexattn::cuda {

// Why NVRTC cannot be used, or an empty string. The first call loads it.
const std::string& nvrtc_failure();

// Such as "13.0". These throw unsupported if there is no NVRTC.
std::string nvrtc_version();
// Whether it makes machine code for this compute capability. For a newer one it makes PTX.
bool nvrtc_knows(int capability);

struct Compiled {
  std::string cubin;
  std::string log;
};

// Throws device_failure, with the log, if `source` does not compile.
Compiled run_nvrtc(const Source& source);

}  // namespace flexattn::cuda
