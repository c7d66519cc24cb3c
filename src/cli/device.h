#pragma once

#include <optional>
#include <string>

#include "core/check.h"
#include "flexattn/execution.h"
#include "io/printable.h"

namespace flexattn::cli {

// The backend that `--device` names. Throws, with the reason, if that is a GPU and there is none.
inline Backend backend_of_device(const std::optional<std::string>& device) {
  if (device.value_or("cpu") == "cpu") {
    return Backend::automatic;
  }
  require(device == "cuda", "--device must be cpu or cuda, not ", io::quote(device.value_or("")));
  for (const BackendInfo& backend : system_info().backends) {
    if (backend.backend == Backend::cuda && !backend.available) {
      fail(ErrorCode::unsupported, "--device cuda cannot be used: ", backend.detail);
    }
  }
  return Backend::cuda;
}

}  // namespace flexattn::cli
