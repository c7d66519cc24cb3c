#include "cuda/backend.h"

#include "core/blocks.h"
#include "core/check.h"
#include "core/threads.h"
#include "cuda/backward.h"
#include "cuda/compiler.h"
#include "cuda/device.h"
#include "cuda/driver.h"
#include "cuda/executor.h"
#include "cuda/late_faults.h"
#include "cuda/nvrtc_library.h"
#include "cuda/staging.h"

namespace flexattn::cuda {
namespace {

int choose_device(const plan::Problem& problem, const Execution& execution) {
  thread_count(execution);  // Unused here, but every backend refuses a bad one.
  const int device =
      normalize_device(problem.device.type == DeviceType::cpu ? -1 : problem.device.index);
  if (const DeviceProperties& gpu = properties(device); gpu.capability < kOldestCapability) {
    fail(ErrorCode::unsupported, "cuda:", device, " (", gpu.name, ") has compute capability ",
         gpu.capability / 10, ".", gpu.capability % 10, ", but the kernels need 8.0");
  }
  return device;
}

// Puts the kernels' executor on the right GPU, and gives it what the caller did not.
class Front final : public plan::Executor {
 public:
  void prepare(const plan::Problem& problem, const Execution& execution) override {
    problem_ = &problem;
    device_ = choose_device(problem, execution);
    const DeviceGuard guard(device_);
    context_key_ = context_key(device_);
    if (on_host()) {
      stage_problem(problem, device_, staged_);
    }
    kernels_->prepare(on_host() ? staged_ : problem, execution);
  }

  std::size_t workspace_bytes() const override {
    const std::size_t bytes = on_host() ? 0 : kernels_->workspace_bytes();
    return bytes > 0 ? bytes + kDeviceAlignment : 0;
  }

  void run(const plan::Arguments& arguments, std::byte* workspace) const override {
    const DeviceGuard guard(device_);
    require(context_key(device_) == context_key_, "cuda:", device_,
            " was reset after the plan was made: make the plan again");
    throw_late_fault(device_);
    if (on_host()) {
      if (plan::reads_offsets(*problem_, arguments)) {
        fail(ErrorCode::unsupported,
             "the cache has taken an offset out of these keys, which only the "
             "CPU puts back: make it with center_keys set to false");
      }
      run_staged(*problem_, staged_, *kernels_, arguments);
      return;
    }
    const std::size_t bytes = kernels_->workspace_bytes();
    const Buffer own =
        Buffer::temporary(device_, workspace == nullptr ? bytes : 0, arguments.stream);
    void* start = workspace;
    std::size_t space = workspace_bytes();
    start = workspace == nullptr ? own.data() : std::align(kDeviceAlignment, bytes, start, space);
    clear_word(arguments.status, arguments.stream);
    kernels_->run(arguments, static_cast<std::byte*>(start));
  }

  std::string explain() const override {
    return concat("device: cuda:", device_, " (", properties(device_).name, ")",
                  on_host() ? ", with copies of the host's tensors" : "", "\n",
                  kernels_->explain());
  }

 private:
  bool on_host() const { return problem_->device.type == DeviceType::cpu; }

  const plan::Problem* problem_ = nullptr;
  int device_ = 0;
  int context_key_ = 0;
  plan::Problem staged_;
  std::unique_ptr<plan::Executor> kernels_ = make_executor();
};

void backward(const plan::Problem& problem, const plan::Backward& call,
              const Execution& execution) {
  const int device = choose_device(problem, execution);
  const DeviceGuard guard(device);
  throw_late_fault(device);
  if (problem.device.type == DeviceType::cpu) {
    plan::Problem staged;
    stage_problem(problem, device, staged);
    run_staged_backward(problem, staged, call, execution.cuda_kernel);
    return;
  }
  clear_word(call.forward.status, call.forward.stream);
  run_backward(problem, call, execution.cuda_kernel);
}

const char* unavailable() {
  const std::string& failure = driver_failure().empty() ? nvrtc_failure() : driver_failure();
  return failure.empty() ? nullptr : failure.c_str();
}

struct Usability {
  bool usable = true;
  std::string remark = {};
};

Usability usability_of(int device) {
  const int capability = properties(device).capability;
  if (capability < kOldestCapability) {
    return {false, ", but the kernels need sm_80"};
  }
  if (nvrtc_knows(capability)) {
    return {};
  }
  // A driver's compiler can be missing or switched off, which only a trial shows.
  try {
    compile({"extern \"C\" __global__ void f() {}", concat("sm_", capability), {"f"}})
        ->function(device, 0);
    return {true, ", through PTX since NVRTC does not know it"};
  } catch (const Error& error) {
    return {false,
            concat(", but NVRTC does not know it, and its PTX does not load: ", error.what())};
  }
}

BackendInfo info() {
  if (const char* reason = unavailable()) {
    return {Backend::cuda, false, reason};
  }
  BackendInfo result{Backend::cuda, false, ""};
  for (int device = 0; device < driver().devices; ++device) {
    const DeviceProperties& gpu = properties(device);
    const auto [usable, remark] = usability_of(device);
    result.available = result.available || usable;
    result.detail += concat("cuda:", device, " ", gpu.name, " (sm_", gpu.capability, remark, ", ",
                            gpu.memory_bytes >> 20, " MiB); ");
  }
  result.detail += concat("driver for CUDA ", driver().version / 1000, ".",
                          driver().version % 1000 / 10, "; NVRTC ", nvrtc_version());
  return result;
}

// Calls on the host that do not ask for a GPU never load the driver.
const char* declines(const plan::Problem& problem, bool asked) {
  if (problem.device.type == DeviceType::cpu && !asked) {
    return "the tensors are on the host, and it was not asked for";
  }
  if (has_blocks(problem.k_dtype) || problem.v_dtype != problem.k_dtype) {
    return "its kernels need keys and values of one dtype, which is not q8_0 or q4_0";
  }
  if (problem.dtype == DType::f64) {
    return "its kernels do not take f64";
  }
  if (std::ranges::any_of(problem.requests,
                          [](const plan::Request& r) { return r.kept.end > 0; })) {
    return "its kernels do not take first_tokens or first_positions";
  }
  if (problem.selection.given) {
    return "its kernels do not take selected keys";
  }
  return problem.picks_rows ? "its kernels do not take kv_rows" : unavailable();
}

}  // namespace

const plan::BackendEntry& backend() {
  static constexpr plan::BackendEntry kEntry = {
      Backend::cuda, info, declines,
      []() -> std::unique_ptr<plan::Executor> { return std::make_unique<Front>(); },
      plan::make_unplanned_backward<backward>};
  return kEntry;
}

int current_device() { return driver_failure().empty() ? normalize_device(-1) : -1; }

}  // namespace flexattn::cuda
