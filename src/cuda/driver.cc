#include "cuda/driver.h"

#include <dlfcn.h>

#include "core/check.h"
#include "core/fork.h"

namespace flexattn::cuda {
namespace {

// The first with kernel parameters past 4 KB.
constexpr int kOldestDriver = 12010;

constexpr const char* kForked =
    "this process was forked from one that had started CUDA, which does not survive a fork: start "
    "it with exec or multiprocessing's 'spawn', or fork before the first use of a GPU";

struct Loaded {
  Driver driver;
  std::string failure;
  std::string forked_failure = kForked;
  std::uint32_t depth = fork_depth();
};

template <class... Arguments>
void resolve(void* library, const char* name, CUresult (*&function)(Arguments...)) {
  function = reinterpret_cast<CUresult (*)(Arguments...)>(dlsym(library, name));
  if (function == nullptr) {
    function = [](Arguments... /*unused*/) { return CUDA_ERROR_NOT_SUPPORTED; };
  }
}

std::string describe(const Driver& driver, CUresult result) {
  const char* name = nullptr;
  const char* text = nullptr;
  if (driver.cuGetErrorName(result, &name) != CUDA_SUCCESS ||
      driver.cuGetErrorString(result, &text) != CUDA_SUCCESS) {
    return concat("error ", static_cast<int>(result));
  }
  return concat(text, " (", name, ")");
}

std::string load(Driver& driver) {
  // It is never closed: the driver's threads outlive any point at which we could.
  void* const library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    return concat("no NVIDIA driver is installed: ", dlerror());
  }
  // cuda.h maps names to versions, such as cuMemAlloc_v2, with macros that must expand first.
#define FLEXATTN_QUOTE(symbol) #symbol
#define FLEXATTN_RESOLVE(function) resolve(library, FLEXATTN_QUOTE(function), driver.function);
  FLEXATTN_DRIVER_FUNCTIONS(FLEXATTN_RESOLVE)
#undef FLEXATTN_RESOLVE
#undef FLEXATTN_QUOTE

  CUresult result = driver.cuInit(0);
  if (result == CUDA_ERROR_NOT_INITIALIZED) {  // Another library had started it in the parent.
    return concat("the NVIDIA driver does not start, as happens if ", kForked);
  }
  result = result == CUDA_SUCCESS ? driver.cuDriverGetVersion(&driver.version) : result;
  result = result == CUDA_SUCCESS ? driver.cuDeviceGetCount(&driver.devices) : result;
  if (result != CUDA_SUCCESS) {
    return concat("the NVIDIA driver does not start: ", describe(driver, result));
  }
  if (driver.version < kOldestDriver) {
    return concat("the NVIDIA driver is for CUDA ", driver.version / 1000, ".",
                  driver.version % 1000 / 10, ", but 12.1 is needed");
  }
  return driver.devices > 0 ? "" : "the NVIDIA driver finds no GPU";
}

// Never destroyed, since plans in static storage may be dropped later.
const Loaded& loaded() {
  return *made_once([] {
    Driver driver;
    std::string failure = load(driver);
    return new Loaded{driver, std::move(failure)};
  });
}

}  // namespace

const std::string& driver_failure() {
  const Loaded& state = loaded();
  return state.failure.empty() && state.depth != fork_depth() ? state.forked_failure
                                                              : state.failure;
}

const Driver& driver() {
  if (!driver_failure().empty()) {
    fail(ErrorCode::unsupported, "no GPU can be used: ", driver_failure());
  }
  return loaded().driver;
}

void check(CUresult result, const char* call) {
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    fail(ErrorCode::out_of_memory, "the GPU is out of memory, in ", call);
  }
  if (result != CUDA_SUCCESS) {
    fail(ErrorCode::device_failure, call, " failed: ", describe(driver(), result));
  }
}

}  // namespace flexattn::cuda
