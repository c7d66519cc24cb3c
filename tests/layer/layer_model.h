#pragma once

// An attention layer in plain float64, which shares no code with the library's.

#include <gtest/gtest.h>

#include <cmath>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "flexattn/layer.h"
#include "support/problem.h"

namespace flexattn::test {

using Values = std::vector<double>;
using Table = std::vector<Values>;  // A row for each token.

inline Values values_of(const Tensor& tensor) {
  if (!tensor.defined()) {
    return {};
  }
  const Tensor copy = tensor.to(DType::f64);
  return {copy.data_as<double>(), copy.data_as<double>() + copy.numel()};
}

inline Table rows_of(const Tensor& tensor) {
  Table rows(tensor.size(0));
  for (std::int64_t row = 0; row < tensor.size(0); ++row) {
    rows[row] = values_of(tensor.select(0, row));
  }
  return rows;
}

// Whether each token's relative L2 error is within `limit`.
inline testing::AssertionResult is_near(const Tensor& actual, const Table& want, double limit) {
  const Table got = rows_of(actual);
  for (std::size_t row = 0; row < got.size(); ++row) {
    double error = 0;
    double norm = 0;
    for (std::size_t i = 0; i < got[row].size(); ++i) {
      error += std::pow(got[row][i] - want.at(row).at(i), 2);
      norm += std::pow(want[row][i], 2);
    }
    if (!(std::sqrt(error) <= limit * std::sqrt(norm))) {
      return testing::AssertionFailure() << "token " << row << " has the error "
                                         << std::sqrt(error / norm) << ", above " << limit;
    }
  }
  return testing::AssertionResult(got.size() == want.size()) << got.size() << " tokens";
}

// Each run of as many values as there are weights shares a mean.
inline void normalize(Values& x, const Values& weight, const RmsNorm& norm) {
  for (std::size_t begin = 0; !weight.empty() && begin < x.size(); begin += weight.size()) {
    const std::span run = std::span(x).subspan(begin, weight.size());
    double mean = 0;
    for (const double value : run) {
      mean += value * value / static_cast<double>(run.size());
    }
    for (std::size_t i = 0; i < run.size(); ++i) {
      run[i] *= (weight[i] + (norm.one_plus_weight ? 1 : 0)) / std::sqrt(mean + norm.eps);
    }
  }
}

inline void rotate(Values& x, std::int64_t dim, std::int64_t position, const Rotary& rotary) {
  const Values frequencies = values_of(rotary.frequencies);
  const bool interleaved = rotary.layout == RotaryLayout::interleaved;
  for (std::size_t head = 0; head < x.size(); head += dim) {
    for (std::size_t i = 0; i < frequencies.size(); ++i) {
      double& a = x[head + (interleaved ? 2 * i : i)];
      double& b = x[head + (interleaved ? 2 * i + 1 : i + frequencies.size())];
      const double angle = static_cast<double>(position) * frequencies[i];
      const double turned = rotary.factor * (a * std::cos(angle) - b * std::sin(angle));
      b = rotary.factor * (b * std::cos(angle) + a * std::sin(angle));
      a = turned;
    }
  }
}

struct Model {
  std::string name = {};
  LayerConfig config = {};
  std::int64_t width = 40;
  bool biases = false;
  enum class Norm { none, per_head, whole } norm = Norm::none;
  bool sinks = false;
  // What the configuration's mods do.
  std::int64_t window = 1 << 30;
  std::function<double(double score, std::int64_t h, std::int64_t q, std::int64_t kv)> score = {};

  std::map<std::string, Tensor> tensors = {};  // As a checkpoint names them.

  std::int64_t kv_heads() const { return config.kv_heads.value_or(config.heads); }
  std::int64_t v_dim() const { return config.v_dim.value_or(config.qk_dim); }

  Model with_weights(DType dtype, std::uint64_t seed = 0) const {
    Model model = *this;
    const auto add = [&](const std::string& key, const Dims& sizes, double deviation) {
      model.tensors[key] =
          random_tensor(dtype, sizes, 100 * seed + model.tensors.size(), deviation).to(dtype);
    };
    const auto add_projection = [&](const std::string& key, std::int64_t out, std::int64_t in) {
      add(key + ".weight", {out, in}, 1 / std::sqrt(static_cast<double>(in)));
      if (biases) {
        add(key + ".bias", {out}, 0.3);
      }
    };
    add_projection("q_proj", config.heads * config.qk_dim, width);
    add_projection("k_proj", kv_heads() * config.qk_dim, width);
    add_projection("v_proj", kv_heads() * v_dim(), width);
    add_projection("o_proj", width, config.heads * v_dim());
    if (norm != Norm::none) {
      const double deviation = config.norm.one_plus_weight ? 0.3 : 1;
      add("q_norm.weight", {(norm == Norm::whole ? config.heads : 1) * config.qk_dim}, deviation);
      add("k_norm.weight", {(norm == Norm::whole ? kv_heads() : 1) * config.qk_dim}, deviation);
    }
    if (sinks) {
      add("sinks", {config.heads}, 2);
    }
    return model;
  }

  Constants store(const std::string& prefix = {}) const {
    Constants constants;
    for (const auto& [key, tensor] : tensors) {
      constants.set(prefix + key, tensor.to(tensor.dtype()));
    }
    return constants;
  }

  AttentionLayer layer(const Execution& execution = {}) const {
    Constants constants = store();
    return AttentionLayer::load(constants, "", config, {.freeze = {.execution = execution}});
  }

  KvCache cache(DType dtype, const std::vector<LayerGroup>& groups = {{{0}, 40}}) const {
    return KvCache({.groups = groups,
                    .kv_heads = kv_heads(),
                    .qk_dim = config.qk_dim,
                    .v_dim = v_dim(),
                    .dtype = dtype,
                    .page_size = 8});
  }

  Values get(const std::string& key) const {
    return tensors.contains(key) ? values_of(tensors.at(key)) : Values();
  }

  Table project(const std::string& key, const Table& x) const {
    const Table weight = rows_of(tensors.at(key + ".weight"));
    Values bias = get(key + ".bias");
    bias.resize(weight.size());
    Table y(x.size(), bias);
    for (std::size_t token = 0; token < x.size(); ++token) {
      for (std::size_t out = 0; out < weight.size(); ++out) {
        for (std::size_t in = 0; in < x[token].size(); ++in) {
          y[token][out] += weight[out][in] * x[token][in];
        }
      }
    }
    return y;
  }

  // One whole causal sequence. The rotary embedding sees `stretch` times each position.
  Table evaluate(const Table& x, std::int64_t stretch = 1) const {
    const std::int64_t dim = config.qk_dim;
    Table q = project("q_proj", x);
    Table k = project("k_proj", x);
    const Table v = project("v_proj", x);
    const Values sink = get("sinks");
    const double scale = config.scale.value_or(1 / std::sqrt(static_cast<double>(dim)));
    Table attended(x.size(), Values(config.heads * v_dim()));
    for (std::int64_t t = 0; t < std::ssize(x); ++t) {
      normalize(q[t], get("q_norm.weight"), config.norm);
      normalize(k[t], get("k_norm.weight"), config.norm);
      rotate(q[t], dim, t * stretch, config.rotary);
      rotate(k[t], dim, t * stretch, config.rotary);
      for (std::int64_t h = 0; h < config.heads; ++h) {
        const std::int64_t kv_head = h / (config.heads / kv_heads());
        const std::span row = std::span(attended[t]).subspan(h * v_dim(), v_dim());
        double sum = sink.empty() ? 0 : std::exp(sink[h]);
        for (std::int64_t key = std::max<std::int64_t>(t - window + 1, 0); key <= t; ++key) {
          double logit = 0;
          for (std::int64_t i = 0; i < dim; ++i) {
            logit += q[t][h * dim + i] * k[key][kv_head * dim + i] * scale;
          }
          const double weight = std::exp(score ? score(logit, h, t, key) : logit);
          sum += weight;
          for (std::int64_t i = 0; i < v_dim(); ++i) {
            row[i] += weight * v[key][kv_head * v_dim() + i];
          }
        }
        for (double& value : row) {
          value /= sum;
        }
      }
    }
    return project("o_proj", attended);
  }
};

inline std::vector<Model> model_families() {
  const MaskMod causal = masks::causal();
  const auto shape = [](std::int64_t heads, std::int64_t kv_heads, std::int64_t dim,
                        LayerConfig config) {
    config.heads = heads;
    config.kv_heads = kv_heads;
    config.qk_dim = dim;
    return config;
  };
  return {
      {"Llama", shape(6, 2, 16, {.rotary = {rotary_frequencies(16, 5e5)}, .mask_mod = causal}), 96},
      {.name = "Qwen2",
       .config = shape(2, 1, 20, {.rotary = {rotary_frequencies(20, 1e6)}, .mask_mod = causal}),
       .biases = true},
      {.name = "Qwen3",
       .config = shape(4, 2, 32, {.rotary = {rotary_frequencies(32, 1e6)}, .mask_mod = causal}),
       .norm = Model::Norm::per_head},
      {.name = "Gemma 3, with Gemma 2's softcap",
       .config = shape(4, 1, 24,
                       {.norm = {.eps = 0.05, .one_plus_weight = true},
                        .rotary = {rotary_frequencies(24)},
                        .score_mod = scores::softcap(2),
                        .mask_mod = masks::sliding_window(19),
                        .scale = 0.15}),
       .norm = Model::Norm::per_head,
       .window = 19,
       .score = [](double score, auto...) { return 2 * std::tanh(score / 2); }},
      {.name = "gpt-oss",
       .config = shape(8, 2, 8,
                       {.rotary = {.frequencies = rotary_frequencies(8, 1.5e5), .factor = 1.35},
                        .mask_mod = masks::sliding_window(11)}),
       .biases = true,
       .sinks = true,
       .window = 11},
      {.name = "odd sizes, a whole norm, a partial interleaved rotary and a block mask",
       .config = shape(3, 3, 13,
                       {.v_dim = 21,
                        .rotary = {rotary_frequencies(6), RotaryLayout::interleaved},
                        .block_mask = BlockMask::create(
                            causal, {.q_len = 99, .kv_len = 99, .q_block = 16, .kv_block = 32})}),
       .width = 17,
       .norm = Model::Norm::whole},
  };
}

}  // namespace flexattn::test
