#include "support/oracle.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "core/blocks.h"
#include "core/check.h"

namespace flexattn::test {
namespace {

using testing::AssertionFailure;
using testing::AssertionResult;
using testing::AssertionSuccess;

Outputs solve(Problem problem) {
  problem.out_dtype = DType::f32;
  problem.out_layout = Layout::row_major;
  return run(problem, reference().execution);
}

Tensor magnitudes_of(const Tensor& tensor) {
  Tensor magnitudes = tensor.to(DType::f32);
  for (float& value : std::span(magnitudes.data_as<float>(), magnitudes.numel())) {
    value = std::abs(value);
  }
  return magnitudes;
}

// With |V| as further columns of V, so that the one run also gives sum(p * |v|).
Outputs solve_with_mass(Problem problem, bool fixed_point) {
  const Tensor& v = problem.v;
  const std::int64_t columns = v.size(3);
  const Tensor both = Tensor::empty(v.dtype(), {v.size(0), v.size(1), v.size(2), 2 * columns});
  const Tensor magnitudes = magnitudes_of(v);
  for (std::int64_t at = 0; fixed_point && at < magnitudes.numel(); at += columns) {
    const std::span row(magnitudes.data_as<float>() + at, columns);
    const float more = std::ranges::max(row) / 16;  // c * u is 2^-6.
    for (float& magnitude : row) {
      magnitude += std::isfinite(more) ? more : 0;
    }
  }
  both.slice(3, 0, columns).copy_from(v);
  both.slice(3, columns, 2 * columns).copy_from(magnitudes);
  problem.v = both;
  return solve(problem);
}

// Each row's largest visible |score| is the max score under another mod.
Tensor score_magnitudes(Problem problem) {
  const ScoreMod mod = problem.options.score_mod;
  problem.options.score_mod = ScoreMod([&](auto score, auto b, auto h, auto q, auto kv) {
    const auto modified = mod.defined() ? mod(score, b, h, q, kv) : score;
    const auto inexact = where(abs(modified) >= problem.score_size.exact_from, 0.0, abs(modified));
    return where(modified < -1e30, 0.0, max(inexact, abs(score)));
  });
  problem.v = problem.v.slice(3, 0, 0);
  return solve(problem).max_scores;
}

// Each row's largest visible scale * sum|q_i k_i|.
Tensor product_magnitudes(Problem problem) {
  problem.q = magnitudes_of(problem.q);
  problem.k = magnitudes_of(problem.k);
  problem.v = problem.v.slice(3, 0, 0).to(DType::f32);
  problem.options.score_mod = {};
  if (problem.options.scale) {
    problem.options.scale = std::abs(*problem.options.scale);
  }
  return solve(problem).max_scores;
}

double finite_magnitude(double value) { return std::isfinite(value) ? std::abs(value) : 0; }

bool is_close(double value, double expected, double tolerance) {
  if (std::isnan(expected)) {
    return std::isnan(value);
  }
  return value == expected || (std::isfinite(value) && std::isfinite(expected) &&
                               std::abs(value - expected) <= tolerance);
}

Dims index_of(std::int64_t element, Dims sizes) {
  for (int dim = sizes.size() - 1; dim >= 0; --dim) {
    const std::int64_t size = std::exchange(sizes[dim], element % sizes[dim]);
    element /= size;
  }
  return sizes;
}

bool has_integer_products(DType precision, DType stored) {
  return precision == DType::bf16 && (stored == DType::i8 || has_blocks(stored));
}

bool rounds_more(const ScoreMod& mod, DType precision, DType storage) {
  const std::string text = mod.defined() ? to_string(mod) : "";
  const bool approximates =
      text.find("tanh") != std::string::npos || text.find("log") != std::string::npos;
  return has_integer_products(precision, storage) ||
         (approximates && precision != DType::f32 && cpu_targets().size() < targets().size());
}

}  // namespace

AssertionResult compare(const std::string& name, const Tensor& actual, const Tensor& expected,
                        const std::function<double(std::int64_t)>& tolerance) {
  if (actual.sizes() != expected.sizes()) {
    return AssertionFailure() << concat(name, " is ", actual.sizes(), ", not ", expected.sizes());
  }
  const Tensor a = actual.to(DType::f64);
  const Tensor b = expected.to(DType::f64);
  const auto* values = a.data_as<const double>();
  const auto* wanted = b.data_as<const double>();
  std::int64_t wrong = 0;
  std::string examples;
  for (std::int64_t i = 0, count = a.numel(); i < count; ++i) {
    if (!is_close(values[i], wanted[i], tolerance(i)) && ++wrong <= 3) {
      examples += concat("\n  ", name, index_of(i, a.sizes()), " is ", values[i], ", not ",
                         wanted[i], " +- ", tolerance(i));
    }
  }
  if (wrong > 0) {
    return AssertionFailure() << wrong << " of " << a.numel() << " are wrong:" << examples;
  }
  return AssertionSuccess();
}

double unit_roundoff(DType dtype) {
  return dtype == DType::f32 ? 0x1p-24 : dtype == DType::f16 ? 0x1p-11 : 0x1p-8;
}

Oracle::Oracle(const Problem& problem, DType precision, DType keys, DType values)
    : unit_roundoff_(unit_roundoff(precision)),
      constant_(precision == DType::f32 ? 32 : 4),
      rounds_more_(rounds_more(problem.options.score_mod, precision, keys)),
      expected_(solve_with_mass(
          problem, has_integer_products(precision, values) &&
                       (problem.q.size(2) <= 32 || problem.options.selected.defined()))) {
  const std::int64_t columns = problem.v.size(3);
  mass_ = expected_.out.slice(3, columns, 2 * columns).to(DType::f32);
  expected_.out = expected_.out.slice(3, 0, columns);
  const Tensor scores = score_magnitudes(problem);
  const Tensor products = problem.score_size.for_any_input ? product_magnitudes(problem) : scores;
  const Tensor& sinks = problem.options.sinks;
  for (std::int64_t row = 0; row < scores.numel(); ++row) {
    const double sink = sinks.defined() ? sinks.get({index_of(row, scores.sizes())[1]}) : 0;
    const auto inexact = [&](double score) {
      return std::abs(score) < problem.score_size.exact_from ? std::abs(score) : 0;
    };
    magnitudes_.push_back(std::max({finite_magnitude(scores.data_as<float>()[row]),
                                    finite_magnitude(products.data_as<float>()[row]), inexact(sink),
                                    inexact(expected_.max_scores.data_as<float>()[row])}));
  }
}

AssertionResult Oracle::accepts(const Outputs& outputs) const {
  const std::int64_t columns = mass_.size(3);
  const auto* mass = mass_.data_as<const float>();
  const auto* winners = expected_.max_scores.data_as<const float>();
  const double underflow = outputs.out.dtype() == DType::f16 ? 0x1p-25 : 0;
  const auto per_element = [&](std::int64_t i) {
    return constant_ * (unit_roundoff_ + 0x1p-24 * magnitudes_[i / columns]) * mass[i] + underflow;
  };
  const auto per_row = [&](std::int64_t row) {
    // Even an exact score rounds the lse.
    const double step = 0x1p-24 * (1 + std::max(magnitudes_[row], finite_magnitude(winners[row])));
    return std::min(unit_roundoff_ + constant_ * step, rounds_more_ ? kInf : 32 * step);
  };
  AssertionResult result = compare("out", outputs.out, expected_.out, per_element);
  if (result) {
    result = compare("lse", outputs.lse, expected_.lse, per_row);
  }
  return result ? compare("max_scores", outputs.max_scores, expected_.max_scores, per_row) : result;
}

AssertionResult Oracle::accepts_every_target(const Problem& problem) const {
  std::string failures;
  for (const Target& target : targets()) {
    const Outputs got = run(problem, target.execution);
    AssertionResult result = accepts(got);
    // Without an lse, the CPU weighs bf16 by other loops.
    if (result && problem.q.dtype() == DType::bf16 && target.execution.backend == Backend::cpu) {
      const Tensor out = Outputs(problem).out;
      AttentionOptions options = problem.options;
      options.execution = target.execution;
      attention(problem.q, problem.k, problem.v, out, options);
      result = same_bits(take_output(out), got.out) << " without an lse";
    }
    if (!result) {
      failures += concat("\non ", target.name, ", ", result.message());
    }
  }
  return failures.empty() ? AssertionSuccess()
                          : AssertionFailure() << problem.describe() << failures;
}

double relative_error(const Tensor& actual, const Tensor& expected) {
  const Tensor a = actual.to(DType::f64);
  const Tensor b = expected.to(DType::f64);
  double errors = 0;
  double squares = 0;
  for (std::int64_t i = 0; i < a.numel(); ++i) {
    errors += std::pow(a.data_as<const double>()[i] - b.data_as<const double>()[i], 2);
    squares += std::pow(b.data_as<const double>()[i], 2);
  }
  return std::sqrt(errors / squares);
}

AssertionResult matches_reference(const Problem& problem) {
  return Oracle(problem).accepts_every_target(problem);
}

AssertionResult is_all(const Tensor& tensor, double value, double tolerance) {
  if (tensor.numel() == 0) {
    return AssertionFailure() << "the tensor has no elements";
  }
  return compare("element", tensor, Tensor(&value, {}).expand(tensor.sizes()),
                 [&](std::int64_t /*element*/) { return tolerance; });
}

AssertionResult same_bits(const Tensor& a, const Tensor& b) {
  AssertionResult result = compare("element", a, b, [](std::int64_t /*element*/) { return 0; });
  if (result && (a.dtype() != b.dtype() ||
                 std::memcmp(a.to(a.dtype()).data(), b.to(b.dtype()).data(),
                             static_cast<std::size_t>(a.numel()) * size_of(a.dtype())) != 0)) {
    return AssertionFailure() << "the values are equal, but not their bits";
  }
  return result;
}

AssertionResult same_bits(const Outputs& a, const Outputs& b) {
  for (const auto member : {&Outputs::out, &Outputs::lse, &Outputs::max_scores}) {
    if (AssertionResult result = same_bits(a.*member, b.*member); !result) {
      return result;
    }
  }
  return AssertionSuccess();
}

}  // namespace flexattn::test
