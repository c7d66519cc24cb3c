#include "bench/layer_case.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "bench/checking.h"
#include "bench/inputs.h"
#include "core/check.h"
#include "core/math.h"
#include "core/scalar.h"
#include "flexattn/masks.h"

namespace flexattn::bench {
namespace {

constexpr DType kType = DType::bf16;
constexpr std::int64_t kLayerPageSize = 32;
constexpr double kRotaryBase = 10000;

// Unit normal times 1 / sqrt(columns), so that the projections are unit normal as attention's
// inputs are in the other workloads. Unscaled, every softmax would pick a single key.
Tensor projection(std::int64_t rows, std::int64_t columns, std::uint64_t seed) {
  Tensor weight = normal(kType, {rows, columns}, seed);
  const double scale = 1 / std::sqrt(static_cast<double>(columns));
  for (BFloat16& value : std::span(weight.data_as<BFloat16>(), rows * columns)) {
    value.bits = to_bf16(bf16_to_float(value.bits) * scale);
  }
  return weight;
}

double stored(double value) { return bf16_to_float(to_bf16(value)); }

double element(const Tensor& contiguous, std::int64_t index) {
  return load_double(contiguous.data(), kType, index);
}

std::vector<double> multiply(const Tensor& weight, const std::vector<double>& x) {
  std::vector<double> y(weight.size(0));
  for (std::int64_t row = 0; row < std::ssize(y); ++row) {
    for (std::int64_t i = 0; i < std::ssize(x); ++i) {
      y[row] += element(weight, row * std::ssize(x) + i) * x[i];
    }
  }
  return y;
}

void rotate(std::span<double> head, std::int64_t position) {
  const std::int64_t pairs = std::ssize(head) / 2;
  for (std::int64_t i = 0; i < pairs; ++i) {
    const double angle = static_cast<double>(position) /
                         std::pow(kRotaryBase, static_cast<double>(i) / static_cast<double>(pairs));
    const double a = head[i];
    const double b = head[i + pairs];
    head[i] = a * std::cos(angle) - b * std::sin(angle);
    head[i + pairs] = b * std::cos(angle) + a * std::sin(angle);
  }
}

}  // namespace

std::string to_string(const LayerProblem& problem) {
  return concat("a layer of width ", problem.width, ", ", problem.heads, "/", problem.heads,
                ", 1 token after ", problem.cached_keys, ", ", problem.dim, ", ", kType,
                "; q >= kv in blocks of ", problem.mask_block);
}

Fields LayerCase::description() const {
  return {{"kind", "layer"},
          {"width", problem_.width},
          {"heads", problem_.heads},
          {"dim", problem_.dim},
          {"cached_keys", problem_.cached_keys},
          {"dtype", std::string(to_string(kType))},
          {"page_size", kLayerPageSize},
          {"mask", "q >= kv"},
          {"mask_block", problem_.mask_block},
          {"rotary_base", kRotaryBase}};
}

Work LayerCase::work() const {
  const std::int64_t weights = 4 * problem_.width * heads_width();
  const std::int64_t cached = 2 * problem_.cached_keys * heads_width();
  return {.flops = 2 * static_cast<double>(weights + cached + 2 * heads_width()),
          .bytes = (problem_.width + weights + cached) * static_cast<std::int64_t>(size_of(kType)),
          .dtype = kType};
}

void LayerCase::set_up(std::int64_t copies) {
  require_memory(static_cast<double>(copies + 1) * static_cast<double>(work().bytes));
  const auto [width, heads, dim, cached_keys, block] = problem_;
  const std::int64_t keys = cached_keys + 1;
  const LayerConfig config{
      .heads = heads,
      .qk_dim = dim,
      .rotary = Rotary{.frequencies = rotary_frequencies(dim, kRotaryBase)},
      .block_mask = BlockMask::create(
          masks::causal(), {.q_len = keys, .kv_len = keys, .q_block = block, .kv_block = block})};
  qkv_ = projection(3 * heads_width(), width, 1);
  output_ = projection(width, heads_width(), 2);
  for (std::int64_t copy = 0; copy < copies; ++copy) {
    layers_.emplace_back(
        config, LayerWeights{.qkv = FrozenWeight::freeze(qkv_, {.execution = execution_}),
                             .output = FrozenWeight::freeze(output_, {.execution = execution_})});
  }

  LayerGroup group{.layers = std::vector<int>(copies), .pages = ceil_div(keys, kLayerPageSize)};
  std::iota(group.layers.begin(), group.layers.end(), 0);
  cache_.emplace(KvCacheOptions{.groups = {group},
                                .kv_heads = heads,
                                .qk_dim = dim,
                                .dtype = kType,
                                .page_size = kLayerPageSize});
  Append append{cache_->add(), cached_keys};
  cache_->reserve({&append, 1});
  k_ = normal(kType, {cached_keys, heads, dim}, 3);
  v_ = normal(kType, {cached_keys, heads, dim}, 4);
  for (const int layer : group.layers) {
    cache_->write(layer, k_, v_, execution_);
  }
  append.tokens = 1;
  cache_->reserve({&append, 1});

  x_ = normal(kType, {1, width}, 5);
  out_ = unwritten(kType, {1, width});
}

void LayerCase::run(std::int64_t copy) {
  const int index = static_cast<int>(copy);
  plan_.replan(layers_[copy], x_, LayerStep::of(*cache_, index), execution_);
  plan_.run(layers_[copy], x_, *cache_, index, out_);
}

std::vector<double> LayerCase::expected() const {
  const std::int64_t dim = problem_.dim;
  const std::int64_t cached = problem_.cached_keys;
  const Tensor x = x_.to(DType::f64);
  std::vector<double> qkv = multiply(qkv_, {x.data_as<double>(), x.data_as<double>() + x.numel()});
  for (std::int64_t begin = 0; begin < 2 * heads_width(); begin += dim) {
    rotate(std::span(qkv).subspan(begin, dim), cached);
  }
  std::ranges::transform(qkv, qkv.begin(), stored);
  // `part` is 1 for keys and 2 for values.
  const auto at = [&](int part, std::int64_t key, std::int64_t feature) {
    return key < cached ? element(part == 1 ? k_ : v_, key * heads_width() + feature)
                        : qkv[part * heads_width() + feature];
  };

  std::vector<double> attended(heads_width());
  for (std::int64_t begin = 0; begin < heads_width(); begin += dim) {
    double sum = 0;
    for (std::int64_t key = 0; key <= cached; ++key) {
      double score = 0;
      for (std::int64_t i = begin; i < begin + dim; ++i) {
        score += qkv[i] * at(1, key, i);
      }
      const double weight = std::exp(score / std::sqrt(static_cast<double>(dim)));
      sum += weight;
      for (std::int64_t i = begin; i < begin + dim; ++i) {
        attended[i] += weight * at(2, key, i);
      }
    }
    for (std::int64_t i = begin; i < begin + dim; ++i) {
      attended[i] = stored(attended[i] / sum);
    }
  }
  return multiply(output_, attended);
}

Accuracy LayerCase::check() const {
  const std::vector<double> want = expected();
  RelativeError error;
  for (std::int64_t i = 0; i < problem_.width; ++i) {
    error.add(element(out_, i), want[i]);
  }
  return {.error = error.value(), .limit = error_limit(kType)};
}

NamedTensors LayerCase::tensors() const {
  return {{"x", x_}, {"qkv_weight", qkv_},          {"output_weight", output_}, {"k", k_},
          {"v", v_}, {"check.expected", expected()}};
}

}  // namespace flexattn::bench
