#include "bench/linear_case.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "bench/checking.h"
#include "bench/inputs.h"
#include "bench/stopwatch.h"
#include "core/check.h"
#include "core/threads.h"

namespace flexattn::bench {
namespace {

constexpr std::int64_t kBlock = 64;

std::int64_t count_blocks(const LinearProblem& problem) {
  return problem.out_features / kBlock * (problem.in_features / kBlock);
}

}  // namespace

std::string to_string(const LinearProblem& problem) {
  return concat(
      problem.rows, " x ", problem.in_features, ", weight ", problem.out_features, " x ",
      problem.in_features, ", ", problem.storage,
      problem.zero_percent > 0 ? concat("; ", problem.zero_percent, "% of its blocks zero") : "");
}

Fields LinearCase::description() const {
  return {{"kind", "linear"},
          {"rows", problem_.rows},
          {"out_features", problem_.out_features},
          {"in_features", problem_.in_features},
          {"dtype", "bf16"},
          {"storage", std::string(to_string(problem_.storage))},
          {"zero_percent", problem_.zero_percent}};
}

std::int64_t LinearCase::zero_blocks() const {
  return count_blocks(problem_) * problem_.zero_percent / 100;
}

Work LinearCase::work() const {
  const std::int64_t kept = (count_blocks(problem_) - zero_blocks()) * kBlock * kBlock;
  const std::int64_t scales = problem_.storage == DType::i8 ? problem_.out_features : 0;
  return {.flops = 2 * static_cast<double>(problem_.rows * kept),
          .bytes = kept * static_cast<std::int64_t>(size_of(problem_.storage)) + 4 * scales +
                   2 * problem_.rows * problem_.in_features,
          .dtype = DType::bf16};
}

Tensor LinearCase::make_weight() const {
  Tensor weight = normal(DType::bf16, {problem_.out_features, problem_.in_features}, 2);
  std::vector<std::int64_t> blocks(count_blocks(problem_));
  std::iota(blocks.begin(), blocks.end(), 0);
  const std::int64_t across = problem_.in_features / kBlock;
  const Tensor zeros = Tensor::zeros(DType::bf16, {kBlock, kBlock});
  for (std::int64_t i = 0; i < zero_blocks(); ++i) {
    std::swap(blocks[i], blocks[i + random_below(3, i, std::ssize(blocks) - i)]);
    const std::int64_t top = blocks[i] / across * kBlock;
    const std::int64_t left = blocks[i] % across * kBlock;
    weight.slice(0, top, top + kBlock).slice(1, left, left + kBlock).copy_from(zeros);
  }
  return weight;
}

void LinearCase::set_up(std::int64_t copies) {
  require_memory(static_cast<double>(copies + 4) * static_cast<double>(work().bytes));
  weight_ = make_weight();
  freeze_seconds_ = std::numeric_limits<double>::infinity();
  frozen_.resize(copies);
  for (FrozenWeight& frozen : frozen_) {
    freeze_seconds_ = std::min(freeze_seconds_, seconds_of([&] {
                                 frozen = FrozenWeight::freeze(
                                     weight_, {.dtype = problem_.storage, .execution = execution_});
                               }));
  }
  // The error leaves out what quantizing lost.
  if (problem_.storage == DType::i8) {
    weight_ = frozen_[0].unpack();
  }
  x_ = normal_copies(DType::bf16, copies, {problem_.rows, problem_.in_features}, 1, execution_);
  workspace_.resize(frozen_[0].workspace_bytes(problem_.rows, execution_));
  out_ = unwritten(DType::bf16, {problem_.rows, problem_.out_features});
}

void LinearCase::run(std::int64_t copy) {
  linear(x_.select(0, copy), frozen_[copy], out_,
         {.workspace = workspace_, .execution = execution_});
}

std::vector<std::int64_t> LinearCase::sampled_rows() const {
  return sample_rows(problem_.rows, std::min<std::int64_t>(problem_.rows, 12));
}

Tensor LinearCase::reference_rows(const std::vector<std::int64_t>& samples) const {
  const Tensor x = x_.select(0, 0).to(DType::f64);
  Tensor expected = Tensor::empty(DType::f32, {std::ssize(samples), problem_.out_features});
  parallel_for(execution_.pool, thread_count(execution_), problem_.out_features,
               [&](std::int64_t feature, int) {
                 const Tensor weights = weight_.select(0, feature).to(DType::f64);
                 for (std::int64_t i = 0; i < std::ssize(samples); ++i) {
                   const double* row = x.data_as<double>() + samples[i] * problem_.in_features;
                   expected.set({i, feature}, std::inner_product(row, row + problem_.in_features,
                                                                 weights.data_as<double>(), 0.0));
                 }
               });
  return expected;
}

Accuracy LinearCase::check() const {
  const std::vector<std::int64_t> samples = sampled_rows();
  const Tensor expected = reference_rows(samples);
  RelativeError error;
  for (std::int64_t i = 0; i < std::ssize(samples); ++i) {
    for (std::int64_t feature = 0; feature < problem_.out_features; ++feature) {
      const double want = expected.get({i, feature});
      error.add(out_.get({samples[i], feature}), want);
    }
  }
  return {.error = error.value_or_absolute(), .limit = error_limit(out_.dtype())};
}

Fields LinearCase::extra_figures() const {
  return {{"freeze_seconds", freeze_seconds_},
          {"weight_bytes", static_cast<std::int64_t>(frozen_[0].bytes())},
          {"provider", std::string(to_string(frozen_[0].provider()))}};
}

NamedTensors LinearCase::tensors() const {
  std::vector<std::int64_t> samples = sampled_rows();
  NamedTensors tensors{
      {"x", x_.select(0, 0)}, {"weight", weight_}, {"check.expected", reference_rows(samples)}};
  tensors.emplace_back("check.rows", Tensor(std::move(samples)));
  return tensors;
}

}  // namespace flexattn::bench
