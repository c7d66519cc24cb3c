#include "support/gradients.h"

#include "core/check.h"
#include "core/scalar.h"
#include "plan/dense.h"
#include "reference/backward.h"
#include "support/oracle.h"

namespace flexattn::test {
namespace {

using testing::AssertionFailure;
using testing::AssertionResult;
using testing::AssertionSuccess;

Dims row_sizes(const Problem& problem) {
  return {problem.q.size(0), problem.q.size(1), problem.q.size(2)};
}

Dims out_sizes(const Problem& problem) {
  Dims sizes = row_sizes(problem);
  sizes.push_back(problem.v.size(3));
  return sizes;
}

}  // namespace

Loss::Loss(const Problem& problem, bool uses_lse, std::uint64_t seed)
    : d_out(guarded_copy(random_tensor(problem.q.dtype(), out_sizes(problem), seed),
                         problem.out_dtype, problem.out_layout)),
      d_lse(uses_lse ? random_tensor(DType::f32, row_sizes(problem), seed + 1) : Tensor()) {}

Gradients make_gradients(const Problem& problem, const Loss& loss) {
  const auto like = [&](const Tensor& input) {
    return poisoned(problem.out_dtype, input.sizes(),
                    input.rank() >= 3 ? problem.out_layout : Layout::row_major);
  };
  Gradients gradients{loss.d_out, loss.d_lse, like(problem.q), like(problem.k), like(problem.v)};
  // Sums over a whole head would overflow an f16.
  const auto wide = [&](const Tensor& input) {
    return problem.out_dtype == DType::f16 ? poisoned(DType::f32, input.sizes()) : like(input);
  };
  if (problem.options.sinks.defined()) {
    gradients.sinks = wide(problem.options.sinks);
  }
  for (const Captured& table : problem.options.score_mod.captures()) {
    if (is_float(table.values().dtype())) {
      gradients.captures.push_back({table, wide(table.values())});
    }
  }
  return gradients;
}

NamedGradients take_gradients(const Gradients& gradients) {
  NamedGradients named = {
      {"q", gradients.q}, {"k", gradients.k}, {"v", gradients.v}, {"sinks", gradients.sinks}};
  for (const auto& [table, gradient] : gradients.captures) {
    named["table " + table.name()] = gradient;
  }
  std::erase_if(named, [](const auto& entry) { return !entry.second.defined(); });
  for (auto& entry : named) {
    entry.second = take_output(entry.second);
  }
  return named;
}

NamedGradients differentiate(const Problem& problem, const Loss& loss, const Execution& execution) {
  const Outputs outputs(problem);
  AttentionOptions options = problem.options;
  options.lse = outputs.lse;
  options.execution = execution;
  attention(problem.q, problem.k, problem.v, outputs.out, options);
  const Gradients gradients = make_gradients(problem, loss);
  attention_backward(problem.q, problem.k, problem.v, outputs.out, gradients, options);
  return take_gradients(gradients);
}

GradientOracle::GradientOracle(const Problem& problem, const Loss& loss) : loss_(loss) {
  Problem wide = problem;
  wide.out_dtype = DType::f32;
  wide.out_layout = Layout::row_major;
  Loss wide_loss = loss;
  wide_loss.d_out = loss.d_out.to(DType::f32);
  const Gradients gradients = make_gradients(wide, wide_loss);
  const Outputs unread(wide);
  wide.options.lse = unread.lse;
  plan::Problem checked;
  const plan::Sizes sizes = plan::describe_dense(wide.q, wide.k, wide.v, wide.options, checked);
  plan::BackwardGoal goal;
  plan::describe_backward(checked, sizes, gradients, goal);
  const plan::ModGradients mod(checked, goal);
  Arena counted;
  const plan::BackwardViews unused(counted, checked);
  const std::shared_ptr<std::byte> memory = allocate(counted.used());
  Arena arena(memory.get());
  const plan::Backward call =
      plan::bind_backward(checked, sizes, goal, mod,
                          {wide.q,
                           {wide.k, wide.v},
                           unread.out,
                           gradients,
                           {.scale = wide.options.scale,
                            .sinks = wide.options.sinks,
                            .lse = unread.lse,
                            .selected = wide.options.selected,
                            .dropout_seed = wide.options.dropout_seed}},
                          {arena, checked}, [](Device device) { return device; });
  reference::run_backward(checked, call, {});
  expected_ = take_gradients(gradients);
  const DType dtype = problem.q.dtype();
  const double constant = dtype == DType::f32 ? 32 : 4;
  const ScoreSize& size = problem.score_size;
  const double score = reference::bound_backward(
      checked, call, {size.for_any_input, size.exact_from, constant * unit_roundoff(dtype)});
  magnitudes_ = take_gradients(gradients);
  relative_ = constant * (unit_roundoff(dtype) + 0x1p-24 * score);
}

AssertionResult GradientOracle::accepts(const NamedGradients& gradients) const {
  for (const auto& [name, expected] : expected_) {
    const Tensor& actual = gradients.at(name);
    const auto* magnitude = magnitudes_.at(name).data_as<const float>();
    const double underflow = actual.dtype() == DType::f16 ? 0x1p-25 : 0x1p-100;
    AssertionResult result = compare(name, actual, expected, [&](std::int64_t i) {
      return relative_ * magnitude[i] + underflow;
    });
    if (!result) {
      return result;
    }
  }
  return AssertionSuccess();
}

AssertionResult GradientOracle::accepts_every_target(const Problem& problem) const {
  std::string failures;
  for (const Target& target : targets()) {
    if (const AssertionResult result = accepts(differentiate(problem, loss_, target.execution));
        !result) {
      failures += concat("\non ", target.name, ", ", result.message());
    }
  }
  return failures.empty() ? AssertionSuccess()
                          : AssertionFailure() << problem.describe() << failures;
}

AssertionResult gradients_match_reference(const Problem& problem) {
  return GradientOracle(problem, Loss(problem)).accepts_every_target(problem);
}

AssertionResult same_bits(const NamedGradients& a, const NamedGradients& b) {
  for (const auto& [name, gradient] : a) {
    if (AssertionResult result = same_bits(gradient, b.at(name)); !result) {
      return result << "\nin the gradient of " << name;
    }
  }
  return AssertionSuccess();
}

}  // namespace flexattn::test
