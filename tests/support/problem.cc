#include "support/problem.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <sstream>

#include "core/check.h"
#include "support/indices.h"
#include "support/random.h"

namespace flexattn::test {
namespace {

Target gpu_target(CudaKernel kernel) {
  const std::vector<BackendInfo> backends = system_info().backends;
  const BackendInfo& cuda = *std::ranges::find(backends, Backend::cuda, &BackendInfo::backend);
  if (!cuda.available ||
      (kernel == CudaKernel::hopper && cuda.detail.find("sm_90") == std::string::npos)) {
    std::printf("Skipped: no GPU for the %s kernel: %s\n", concat(kernel).c_str(),
                cuda.detail.c_str());
    std::exit(77);
  }
  return {concat("cuda-", kernel), {.backend = Backend::cuda, .cuda_kernel = kernel}};
}

// Finds the targets before any test runs.
class TargetFinder : public testing::Environment {
  void SetUp() override { targets(); }
};
// NOLINTNEXTLINE(cert-err58-cpp): this is how GoogleTest takes set-up without a main().
const testing::Environment* const kFinder = testing::AddGlobalTestEnvironment(new TargetFinder);

std::vector<Target> find_targets() {
  std::vector<Target> all;
  for (const Isa isa : system_info().isas) {
    all.push_back({std::string(to_string(isa)),
                   {.backend = Backend::cpu, .max_isa = isa, .gemm = GemmProvider::builtin}});
  }
  if (std::ranges::count(system_info().gemm_providers, GemmProvider::onednn) > 0) {
    all.push_back({"onednn", {.backend = Backend::cpu, .gemm = GemmProvider::onednn}});
  }
  std::vector<Target> chosen;
  const char* names = std::getenv("FLEXATTN_TEST_TARGETS");
  std::istringstream list(names != nullptr ? names : "");
  for (std::string name; std::getline(list, name, ',');) {
    if (name == "cuda-portable" || name == "cuda-hopper") {
      all.push_back(gpu_target(name == "cuda-hopper" ? CudaKernel::hopper : CudaKernel::portable));
    }
    const auto found = std::ranges::find(all, name, &Target::name);
    require(found != all.end(), "FLEXATTN_TEST_TARGETS names ", name, ", which is not available");
    chosen.push_back(*found);
  }
  require(!all.empty(), "no target is available");
  return chosen.empty() ? all : chosen;
}

Outputs collect(const Outputs& outputs) {
  return {take_output(outputs.out), take_output(outputs.lse), take_output(outputs.max_scores)};
}

Tensor output(const Problem& problem, DType dtype, std::optional<std::int64_t> columns = {}) {
  Dims sizes = {problem.q.size(0), problem.q.size(1), problem.q.size(2)};
  if (columns) {
    sizes.push_back(*columns);
  }
  return poisoned(dtype, sizes, problem.out_layout);
}

}  // namespace

Problem::Problem(DType dtype, const Shape& shape, AttentionOptions given, std::uint64_t seed)
    : options(std::move(given)), out_dtype(dtype) {
  const std::int64_t kv_batch = shape.shared_kv ? 1 : shape.batch;
  q = random_tensor(dtype, {shape.batch, shape.heads, shape.q_len, shape.qk_dim}, 3 * seed);
  k = random_tensor(dtype, {kv_batch, shape.kv_heads, shape.kv_len, shape.qk_dim}, 3 * seed + 1);
  v = random_tensor(dtype, {kv_batch, shape.kv_heads, shape.kv_len, shape.v_dim}, 3 * seed + 2);
}

std::string Problem::describe() const {
  std::string text = concat(q.dtype(), " to ", out_dtype, ": q ", q.sizes(), " by ", q.strides(),
                            ", k ", k.sizes(), " by ", k.strides(), ", v ", v.sizes(), " by ",
                            v.strides(), ", output layout ", static_cast<int>(out_layout));
  if (const BlockMask& mask = options.block_mask; mask.defined()) {
    text += concat(", blocks of ", mask.q_block(), " x ", mask.kv_block());
  }
  return text;
}

Problem mean_position(DType dtype, const Shape& shape, AttentionOptions options) {
  Problem problem(dtype, shape, std::move(options));
  fill(problem.q, 0);
  problem.v = tabulate(dtype, problem.v.sizes(), [](const Dims& index) { return index[2]; });
  problem.out_dtype = DType::f32;
  return problem;
}

Tensor random_tensor(DType dtype, const Dims& sizes, std::uint64_t seed, double deviation) {
  Random random(seed);
  return tabulate(dtype, sizes, [&](const Dims& /*index*/) { return deviation * random.bell(); });
}

void fill(const Tensor& tensor, double value) {
  tensor.copy_from(Tensor(&value, {}).expand(tensor.sizes()));
}

Tensor tabulate(DType dtype, const Dims& sizes, const std::function<double(const Dims&)>& value) {
  const Tensor values = Tensor::empty(DType::f64, sizes);
  auto* next = values.data_as<double>();
  for_each_index(sizes, [&](const Dims& index) { *next++ = value(index); });
  return guarded_copy(values, dtype);
}

Tensor integers(const std::vector<std::int64_t>& values, DType dtype) {
  return guarded_copy(values, dtype);
}

const std::vector<Target>& targets() {
  static const std::vector<Target> found = find_targets();
  return found;
}

std::vector<Target> cpu_targets() {
  std::vector<Target> found = targets();
  std::erase_if(found,
                [](const Target& target) { return target.execution.backend != Backend::cpu; });
  return found;
}

const Target& reference() {
  static const Target target = {"reference", {.backend = Backend::reference}};
  return target;
}

std::vector<Target> with_reference(std::vector<Target> others) {
  others.push_back(reference());
  return others;
}

void on_every_target(const std::function<void(DType, const Execution&)>& test) {
  for (const Target& target : with_reference(targets())) {
    for (const DType dtype : kDTypes) {
      SCOPED_TRACE(concat(dtype, " on ", target.name));
      test(dtype, target.execution);
    }
  }
}

Outputs::Outputs(const Problem& problem)
    : Outputs(output(problem, problem.out_dtype, problem.v.size(3)), output(problem, DType::f32),
              output(problem, DType::f32)) {}

Outputs::Outputs(Tensor values, Tensor logs, Tensor maxima)
    : out(std::move(values)), lse(std::move(logs)), max_scores(std::move(maxima)) {}

Outputs Outputs::slice(int dim, std::int64_t begin, std::int64_t end) const {
  return {out.slice(dim, begin, end), lse.slice(dim, begin, end),
          max_scores.slice(dim, begin, end)};
}

bool Outputs::untouched() const {
  return is_poisoned(out) && is_poisoned(lse) && is_poisoned(max_scores);
}

Tensor take_output(const Tensor& output) {
  Tensor copy = output.to(output.dtype());
  poison(output);
  EXPECT_TRUE(is_poisoned(output))
      << "written between the elements of an output with strides " << to_string(output.strides());
  return copy;
}

Plan make_plan(const Problem& problem, const Execution& execution) {
  AttentionOptions options = problem.options;
  options.execution = execution;
  return {problem.q, problem.k, problem.v, options};
}

Outputs run(const Problem& problem, const Execution& execution) {
  const Outputs outputs(problem);
  AttentionOptions options = problem.options;
  options.lse = outputs.lse;
  options.max_scores = outputs.max_scores;
  options.execution = execution;
  attention(problem.q, problem.k, problem.v, outputs.out, options);
  return collect(outputs);
}

Outputs run(const Plan& plan, const Problem& problem, RunOptions options) {
  const Outputs outputs(problem);
  options.lse = outputs.lse;
  options.max_scores = outputs.max_scores;
  plan.run(problem.q, problem.k, problem.v, outputs.out, options);
  return collect(outputs);
}

bool takes_turn() {
  static std::int64_t turn = 0;
  return turn++ % setting("FLEXATTN_TEST_PARTS", 1) == setting("FLEXATTN_TEST_PART", 0);
}

std::int64_t setting(const char* name, std::int64_t otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoll(text) : otherwise;
}

}  // namespace flexattn::test
