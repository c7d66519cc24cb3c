#include "dispatch/dispatcher.h"

#include <array>
#include <cstdlib>

#include "core/check.h"
#include "core/fork.h"
#include "core/isa.h"
#include "core/threads.h"
#include "cpu/attention/backend.h"
#include "cpu/engines/provider.h"
#include "cuda/backend.h"
#include "reference/backend.h"

namespace flexattn {
namespace {

// In order of preference.
std::array<const plan::BackendEntry*, 3> backends() {
  return {&cpu::backend(), &cuda::backend(), &reference::backend()};
}

const char* reason_against(const plan::BackendEntry& entry, const plan::Problem& problem,
                           Backend wanted) {
  if (wanted != Backend::automatic && wanted != entry.backend) {
    return "another backend was asked for";
  }
  return entry.declines(problem, wanted == entry.backend);
}

}  // namespace

namespace dispatch {

const plan::BackendEntry& choose_backend(const plan::Problem& problem, Backend wanted) {
  for (const plan::BackendEntry* entry : backends()) {
    if (reason_against(*entry, problem, wanted) == nullptr) {
      return *entry;
    }
  }
  std::string reasons;
  for (const plan::BackendEntry* entry : backends()) {
    reasons += concat("; ", entry->backend, ": ", reason_against(*entry, problem, wanted));
  }
  fail(ErrorCode::unsupported, "no backend takes ", problem, reasons);
}

std::string explain_choice(const plan::Problem& problem, Backend wanted) {
  const plan::BackendEntry& chosen = choose_backend(problem, wanted);
  std::string text = concat("backend: ", chosen.backend, "\n");
  for (const plan::BackendEntry* entry : backends()) {
    if (entry != &chosen) {
      const char* reason = reason_against(*entry, problem, wanted);
      text +=
          concat("not ", entry->backend, ": ", reason != nullptr ? reason : "it comes later", "\n");
    }
  }
  return text;
}

Device normalized(Device device) {
  if (device.type == DeviceType::cuda && device.index == -1) {
    device.index = cuda::current_device();
  }
  return device;
}

Tensor normalized(const Tensor& tensor) {
  const Device device = normalized(tensor.device());
  if (device == tensor.device()) {
    return tensor;
  }
  return {tensor.data(),
          tensor.dtype(),
          tensor.sizes(),
          {.strides = tensor.strides(), .device = device, .owner = tensor.owner()}};
}

bool verbose() {
  return made_once([] {
    const char* value = std::getenv("FLEXATTN_VERBOSE");
    return value != nullptr && *value != '\0' && std::string_view(value) != "0";
  });
}

}  // namespace dispatch

std::string_view to_string(Backend backend) {
  switch (backend) {
    case Backend::automatic:
      return "automatic";
    case Backend::cpu:
      return "cpu";
    case Backend::reference:
      return "reference";
    case Backend::cuda:
      return "cuda";
  }
  fail(ErrorCode::invalid_argument, "unknown backend number ", static_cast<int>(backend));
}

std::string_view to_string(GemmProvider provider) {
  switch (provider) {
    case GemmProvider::automatic:
      return "automatic";
    case GemmProvider::builtin:
      return "builtin";
    case GemmProvider::onednn:
      return "onednn";
  }
  fail(ErrorCode::invalid_argument, "unknown GEMM provider number ", static_cast<int>(provider));
}

std::string_view to_string(CudaKernel kernel) {
  switch (kernel) {
    case CudaKernel::automatic:
      return "automatic";
    case CudaKernel::portable:
      return "portable";
    case CudaKernel::hopper:
      return "hopper";
  }
  fail(ErrorCode::invalid_argument, "unknown CUDA kernel number ", static_cast<int>(kernel));
}

SystemInfo system_info() {
  return guarded([] {
    SystemInfo info{FLEXATTN_VERSION,        cpu::usable_isas(), thread_count({}), {},
                    cpu::usable_providers(), describe_nodes()};
    for (const plan::BackendEntry* entry : backends()) {
      info.backends.push_back(entry->info());
    }
    return info;
  });
}

}  // namespace flexattn
