#pragma once

// Moves the test harness's problems to a GPU, and their results back.

#include <gtest/gtest.h>

#include <memory>
#include <vector>

#include "core/overlap.h"
#include "cuda/device.h"
#include "cuda/driver.h"
#include "support/problem.h"

namespace flexattn::test {

inline void on_gpu_targets(const std::function<void(const Execution&)>& test) {
  if (!cpu_targets().empty()) {
    GTEST_SKIP() << "set FLEXATTN_TEST_TARGETS to cuda-portable or cuda-hopper";
  }
  for (const Target& target : targets()) {
    SCOPED_TRACE(target.name);
    test(target.execution);
  }
}

// It does not wait for the default stream, nor that for it.
class Stream {
 public:
  Stream() { FLEXATTN_CUDA(cuStreamCreate, &stream_, CU_STREAM_NON_BLOCKING); }
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream() { destroy_(stream_); }
  CUstream get() const { return stream_; }

 private:
  cuda::DeviceGuard guard_{0};
  decltype(&cuStreamDestroy) destroy_ = cuda::driver().cuStreamDestroy;
  CUstream stream_ = nullptr;
};

inline std::int64_t bytes_before(const Tensor& tensor) {
  return tensor.numel() > 0
             ? reinterpret_cast<std::intptr_t>(tensor.data()) - address_range(tensor).begin
             : 0;
}

// From a view's lowest byte to its highest.
inline std::span<std::byte> bytes_of(const Tensor& tensor) {
  return {static_cast<std::byte*>(const_cast<void*>(tensor.data())) - bytes_before(tensor),
          static_cast<std::size_t>(address_range(tensor).size())};
}

// With the same strides and the same bytes between the elements, in an allocation of exactly that
// size.
inline Tensor to_gpu(const Tensor& host, int device = 0) {
  if (!host.defined()) {
    return host;
  }
  const auto buffer = std::make_shared<cuda::Buffer>(cuda::Buffer::copy_of(device, bytes_of(host)));
  return {static_cast<void*>(buffer->data() + bytes_before(host)),
          host.dtype(),
          host.sizes(),
          {.strides = host.strides(), .device = {DeviceType::cuda, device}, .owner = buffer}};
}

// Overwrites `host`, which has `gpu`'s layout, after the stream's work.
inline void copy_back(const Tensor& host, const Tensor& gpu, void* stream = nullptr) {
  const cuda::DeviceGuard guard(gpu.device().index);
  cuda::download(bytes_of(host), bytes_of(gpu).data(), stream);
}

inline ScoreMod to_gpu(const ScoreMod& mod, int device = 0) {
  std::vector<Captured> tables;
  for (const Captured& table : mod.captures()) {
    tables.emplace_back(to_gpu(table.values(), device), table.name());
  }
  return tables.empty() ? mod : ScoreMod::parse(to_string(mod), tables);
}

// A problem's tensors, score tables and poisoned outputs on a GPU.
struct GpuCall {
  GpuCall(const Problem& problem, const Execution& execution, int device = 0)
      : host(problem),
        q(to_gpu(problem.q, device)),
        k(to_gpu(problem.k, device)),
        v(to_gpu(problem.v, device)),
        out(to_gpu(host.out, device)),
        options(problem.options) {
    options.score_mod = to_gpu(options.score_mod, device);
    options.sinks = to_gpu(options.sinks, device);
    options.lse = to_gpu(host.lse, device);
    options.max_scores = to_gpu(host.max_scores, device);
    options.execution = execution;
    options.execution.backend = Backend::automatic;
  }

  Plan plan() const { return {q, k, v, options}; }
  void call() const { attention(q, k, v, out, options); }
  void run(const Plan& plan, const RunOptions& with = {}) const { plan.run(q, k, v, out, with); }

  // Row-major copies. The outputs are then poisoned again, and must have been between elements.
  Outputs take(void* stream = nullptr) const {
    const auto fetch = [&](const Tensor& mirror, const Tensor& gpu) {
      copy_back(mirror, gpu, stream);
      Tensor copy = mirror.to(mirror.dtype());
      poison(mirror);
      EXPECT_TRUE(is_poisoned(mirror)) << "written between the elements of an output";
      const cuda::DeviceGuard guard(gpu.device().index);
      cuda::upload(bytes_of(gpu).data(), bytes_of(mirror), stream);
      FLEXATTN_CUDA(cuStreamSynchronize, cuda::stream_of(stream));
      return copy;
    };
    return {fetch(host.out, out), fetch(host.lse, options.lse),
            fetch(host.max_scores, options.max_scores)};
  }

  Outputs host;
  Tensor q;
  Tensor k;
  Tensor v;
  Tensor out;
  AttentionOptions options;
};

}  // namespace flexattn::test
