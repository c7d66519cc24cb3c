#include "bench/gpu_case.h"

#include "bench/attention_case.h"
#include "core/check.h"

#ifdef FLEXATTN_WITH_CUDA
#include "bench/stopwatch.h"
#include "cuda/device.h"
#include "cuda/driver.h"
#endif

namespace flexattn::bench {
namespace {

#ifdef FLEXATTN_WITH_CUDA

// Of a tensor without gaps or negative strides.
std::span<const std::byte> bytes_of(const Tensor& tensor) {
  return {static_cast<const std::byte*>(tensor.data()), tensor.numel() * size_of(tensor.dtype())};
}

class GpuCase final : public Case {
 public:
  explicit GpuCase(std::unique_ptr<Case> host)
      : owner_(std::move(host)), host_(static_cast<AttentionCase&>(*owner_)) {}

  Fields description() const override {
    Fields fields = host_.description();
    fields.emplace_back("device", cuda::properties(device_).name);
    return fields;
  }
  // The CPU's ceilings do not apply.
  Work work() const override { return {}; }

  void set_up(std::int64_t /*copies*/) override {
    host_.set_up(1);
    for (const Tensor& input : host_.inputs()) {
      inputs_.push_back(upload(input));
    }
    out_ = upload(host_.output());
    AttentionOptions options = host_.options();
    std::vector<Captured> tables;
    for (const Captured& table : options.score_mod.captures()) {
      tables.emplace_back(upload(table.values().to(table.values().dtype())), table.name());
    }
    if (!tables.empty()) {
      options.score_mod = ScoreMod::parse(to_string(options.score_mod), tables);
    }
    options.execution.backend = Backend::cuda;
    plan_.replan(inputs_[0], inputs_[1], inputs_[2], options);
    workspace_ = cuda::Buffer::lasting(device_, plan_.workspace_bytes());
  }

  void run(std::int64_t /*copy*/) override { run_and_wait(1); }

  Accuracy check() const override {
    const cuda::DeviceGuard guard(device_);
    cuda::download({static_cast<std::byte*>(host_.output().mutable_data()), bytes_of(out_).size()},
                   out_.data(), nullptr);
    return host_.check();
  }

  // Runs that are queued back to back hide the launch and the wait.
  Fields extra_figures() const override {
    constexpr int kQueued = 20;
    const double seconds = seconds_of([&] { run_and_wait(kQueued); }) / kQueued;
    const Work done = host_.work();
    return {{"queued_seconds", seconds},
            {"tflops", done.flops / seconds / 1e12},
            {"gbps", static_cast<double>(done.bytes) / seconds / 1e9}};
  }

  NamedTensors tensors() const override { return host_.tensors(); }

 private:
  Tensor upload(const Tensor& host) const {
    const auto copy =
        std::make_shared<cuda::Buffer>(cuda::Buffer::copy_of(device_, bytes_of(host)));
    return {static_cast<void*>(copy->data()),
            host.dtype(),
            host.sizes(),
            {.strides = host.strides(), .device = {DeviceType::cuda, device_}, .owner = copy}};
  }

  void run_and_wait(int runs) const {
    const cuda::DeviceGuard guard(device_);
    for (int i = 0; i < runs; ++i) {
      plan_.run(inputs_[0], inputs_[1], inputs_[2], out_,
                {.workspace = {workspace_.data(), workspace_.size()}});
    }
    FLEXATTN_CUDA(cuStreamSynchronize, nullptr);
  }

  std::unique_ptr<Case> owner_;
  AttentionCase& host_;
  int device_ = cuda::normalize_device(-1);
  std::vector<Tensor> inputs_;
  Tensor out_;
  Plan plan_;
  cuda::Buffer workspace_;
};

#endif

}  // namespace

std::unique_ptr<Case> on_gpu(std::unique_ptr<Case> host) {
  if (dynamic_cast<AttentionCase*>(host.get()) == nullptr) {
    fail(ErrorCode::unsupported, "only attention on plain tensors can be timed on a GPU");
  }
#ifdef FLEXATTN_WITH_CUDA
  return std::make_unique<GpuCase>(std::move(host));
#else
  fail(ErrorCode::unsupported, "this build has no CUDA backend");
#endif
}

}  // namespace flexattn::bench
