#include "cli/accuracy.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <limits>
#include <span>

#include "core/check.h"

namespace flexattn::cli {
namespace {

std::span<float> floats(const Tensor& dense) {
  return {dense.data_as<float>(), static_cast<std::size_t>(dense.numel())};
}

struct Reference {
  Tensor out;
  Tensor lse;
  Tensor max_scores;
};

Reference solve(const Tensor& q, const Tensor& k, const Tensor& v, AttentionOptions options) {
  const Dims rows = {q.size(0), q.size(1), q.size(2)};
  Reference result = {Tensor::empty(DType::f32, {rows[0], rows[1], rows[2], v.size(3)}),
                      Tensor::empty(DType::f32, rows), Tensor::empty(DType::f32, rows)};
  options.lse = result.lse;
  options.max_scores = result.max_scores;
  options.execution.backend = Backend::reference;
  attention(q, k, v, result.out, options);
  return result;
}

Tensor magnitudes_of(const Tensor& tensor) {
  Tensor magnitudes = tensor.to(DType::f32);
  for (float& value : floats(magnitudes)) {
    value = std::abs(value);
  }
  return magnitudes;
}

// Each row is v, then |v|, so that one pass gives both the output and sum(p * |v|).
Tensor beside_magnitudes(const Tensor& v) {
  const std::int64_t dim = v.size(3);
  Tensor both = Tensor::empty(v.dtype(), {v.size(0), v.size(1), v.size(2), 2 * dim});
  both.slice(3, 0, dim).copy_from(v);
  both.slice(3, dim, 2 * dim).copy_from(magnitudes_of(v));
  return both;
}

// Each row's largest visible |score|, before or after the mod. A score that the mod makes hugely
// negative is a way of masking, and must not loosen the bound.
Tensor score_magnitudes(const Tensor& q, const Tensor& k, const Tensor& v,
                        AttentionOptions options) {
  const ScoreMod mod = options.score_mod;
  options.score_mod = ScoreMod([&](auto score, auto b, auto h, auto query, auto kv) {
    const Expr modified = mod.defined() ? mod(score, b, h, query, kv) : score;
    return where(modified <= -1e9, 0.0, max(abs(modified), abs(score)));
  });
  return solve(q, k, v.slice(3, 0, 0), options).max_scores;
}

// Each row's largest visible scale * sum|q_i k_i|, which is what counts where products cancel.
Tensor product_magnitudes(const Tensor& q, const Tensor& k, const Tensor& v,
                          AttentionOptions options) {
  options.score_mod = {};
  if (options.scale) {
    options.scale = std::abs(*options.scale);
  }
  return solve(magnitudes_of(q), magnitudes_of(k), magnitudes_of(v.slice(3, 0, 0)), options)
      .max_scores;
}

double finite_or_zero(double value) { return std::isfinite(value) ? value : 0; }

double share_of_bound(double value, double expected, double bound) {
  if (value == expected || (std::isnan(value) && std::isnan(expected))) {
    return 0;
  }
  const double share = std::abs(value - expected) / bound;
  return std::isnan(share) ? std::numeric_limits<double>::infinity() : share;
}

}  // namespace

Accuracy measure_accuracy(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out,
                          const AttentionOptions& options) {
  const Reference reference = solve(q, k, beside_magnitudes(v), options);
  const Tensor magnitudes = score_magnitudes(q, k, v, options);
  const Tensor products = product_magnitudes(q, k, v, options);
  const Tensor dense_out = out.to(DType::f32);
  const Tensor dense_lse = options.lse.to(DType::f32);

  // The tests' oracle states the bounds on its own, so that a mistake here cannot loosen them.
  const DType dtype = q.dtype();
  const double roundoff = dtype == DType::f32 ? 0x1p-24 : dtype == DType::f16 ? 0x1p-11 : 0x1p-8;
  const double constant = dtype == DType::f32 ? 32 : 4;
  const double underflow = out.dtype() == DType::f16 ? 0x1p-25 : std::numeric_limits<float>::min();
  const double roundings = std::max(1.0, 2 * static_cast<double>(q.size(3)) / constant);
  const auto dim = static_cast<std::size_t>(v.size(3));

  Accuracy result;
  double error_squares = 0;
  double value_squares = 0;
  const auto record = [&](double value, double expected, double bound) {
    result.share_of_bound = std::max(result.share_of_bound, share_of_bound(value, expected, bound));
    return finite_or_zero(std::abs(value - expected));
  };
  const std::span<const float> lse = floats(dense_lse);
  for (std::size_t row = 0; row < lse.size(); ++row) {
    // The lse stands in for a sink, and for a row whose scores are all hugely negative.
    const double expected_lse = floats(reference.lse)[row];
    const double score =
        std::max({finite_or_zero(floats(magnitudes)[row]), finite_or_zero(std::abs(expected_lse)),
                  roundings * finite_or_zero(floats(products)[row])});
    const double lse_bound = 32 * 0x1p-24 * (1 + score);
    result.max_lse_error =
        std::max(result.max_lse_error, record(lse[row], expected_lse, lse_bound));

    const auto values = floats(dense_out).subspan(row * dim, dim);
    const auto expected = floats(reference.out).subspan(row * 2 * dim, 2 * dim);
    for (std::size_t i = 0; i < dim; ++i) {
      const double bound = constant * (roundoff + 0x1p-24 * score) * expected[dim + i] + underflow;
      const double error = record(values[i], expected[i], bound);
      const double size = finite_or_zero(expected[i]);
      result.max_error = std::max(result.max_error, error);
      result.not_finite += std::isfinite(expected[i]) ? 0 : 1;
      error_squares += error * error;
      value_squares += size * size;
    }
  }
  result.relative_l2 = std::sqrt(value_squares > 0 ? error_squares / value_squares : error_squares);
  return result;
}

std::string to_string(const Accuracy& accuracy) {
  std::array<char, 200> text{};
  std::snprintf(text.data(), text.size(),
                "relative L2 error %.2e, largest error %.2e (lse %.2e), %.3g times the bound",
                accuracy.relative_l2, accuracy.max_error, accuracy.max_lse_error,
                accuracy.share_of_bound);
  return accuracy.not_finite == 0 ? text.data()
                                  : concat(text.data(), "; ", accuracy.not_finite,
                                           " elements of the reference are NaN or infinite");
}

}  // namespace flexattn::cli
