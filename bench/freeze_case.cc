#include "bench/freeze_case.h"

#include <algorithm>
#include <fstream>
#include <limits>

#include "bench/inputs.h"
#include "core/check.h"
#include "flexattn/constants.h"

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace flexattn::bench {
namespace {

std::int64_t bytes_of(const Dims& sizes) { return sizes[0] * sizes[1] * 2; }

std::int64_t model_bytes(const FreezeProblem& problem) {
  std::int64_t bytes = 0;
  for (const Dims& sizes : problem.layer) {
    bytes += problem.layers * bytes_of(sizes);
  }
  return bytes;
}

// "VmRSS:" is the resident memory now, and "VmHWM:" its peak.
std::int64_t process_bytes(std::string_view field) {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(field)) {
      return std::stoll(line.substr(field.size())) * 1024;
    }
  }
  fail(ErrorCode::unsupported, "/proc/self/status does not give ", field);
}

void forget_peak() {
  if (!(std::ofstream("/proc/self/clear_refs") << "5" << std::flush)) {
    fail(ErrorCode::unsupported, "cannot reset the peak memory through /proc/self/clear_refs");
  }
}

}  // namespace

std::string to_string(const FreezeProblem& problem) {
  return concat("a store of ", problem.layers * std::ssize(problem.layer), " bf16 weights, ",
                model_bytes(problem) >> 20, " MiB");
}

FreezeCase::FreezeCase(FreezeProblem problem, const Execution& execution)
    : problem_(std::move(problem)), execution_(execution) {}

Fields FreezeCase::description() const {
  return {{"kind", "freeze"}, {"bytes", model_bytes(problem_)}};
}

void FreezeCase::set_up(std::int64_t /*copies*/) {
  largest_ = normal(DType::bf16, std::ranges::max(problem_.layer, {}, bytes_of), 1);
}

void FreezeCase::run(std::int64_t /*copy*/) {
  frozen_ = FrozenWeight::freeze(largest_, {.execution = execution_});
}

Accuracy FreezeCase::check() const {
  const Tensor found = frozen_.unpack();
  const Tensor expected = largest_.to(DType::f32);
  const auto* values = expected.data_as<const float>();
  const bool same = std::equal(values, values + expected.numel(), found.data_as<const float>());
  return {.error = same ? 0 : std::numeric_limits<double>::infinity(), .limit = 0};
}

Fields FreezeCase::extra_figures() const {
  const std::int64_t one_copy = model_bytes(problem_);
  require_memory(2 * static_cast<double>(one_copy));
#ifdef __GLIBC__
  // Freezing would also hand back what earlier workloads have freed, and get the credit.
  malloc_trim(0);
#endif
  Constants model;
  const std::int64_t before = process_bytes("VmRSS:");
  for (std::int64_t layer = 0; layer < problem_.layers; ++layer) {
    for (std::int64_t i = 0; i < std::ssize(problem_.layer); ++i) {
      const Dims& sizes = problem_.layer[i];
      model.set(concat(layer, ".", i), largest_.view({largest_.numel()})
                                           .slice(0, 0, sizes[0] * sizes[1])
                                           .view(sizes)
                                           .to(DType::bf16));
    }
  }
  forget_peak();
  model.freeze(model.names(), {.execution = execution_});
  const std::int64_t peak = process_bytes("VmHWM:");
  const std::int64_t after = process_bytes("VmRSS:");
  return {{"one_copy_bytes", one_copy},
          {"resident_bytes", after - before},
          {"peak_over_resident_bytes", peak - after},
          {"largest_weight_bytes", bytes_of(largest_.sizes())}};
}

}  // namespace flexattn::bench
