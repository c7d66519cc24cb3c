// The plugin as ggml loads and calls it, beside ggml's own kernel and against float64.

#include <ggml-alloc.h>
#include <ggml-cpp.h>
#include <ggml-cpu.h>
#include <gmock/gmock.h>

#include <cmath>
#include <cstdlib>
#include <limits>
#include <numeric>

#include "core/check.h"
#include "support/allocations.h"
#include "support/random.h"

namespace flexattn::test {
namespace {

using Int = std::int64_t;
using testing::HasSubstr;

constexpr double kHidden = -std::numeric_limits<double>::infinity();

ggml_backend_dev_t device() {
  static ggml_backend_reg_t registry = ggml_backend_load(PLUGIN);
  require(registry != nullptr, "the plugin does not load");
  return ggml_backend_reg_dev_get(registry, 0);
}

ggml_backend_ptr start_plugin() {
  return ggml_backend_ptr(ggml_backend_dev_init(device(), nullptr));
}

class Variable {
 public:
  Variable(const char* name, const char* value) : name_(name) { setenv(name, value, 1); }
  Variable(const Variable&) = delete;
  Variable& operator=(const Variable&) = delete;
  ~Variable() { unsetenv(name_); }

 private:
  const char* name_;
};

struct Layer {
  ggml_type k_type = GGML_TYPE_F16;
  ggml_type v_type = k_type;
  Int queries = 1;
  Int slots = 1;
  bool picks_rows = false;
  bool latent = false;
  bool sinks = false;
  float max_bias = 0;
  float soft_cap = 0;
  Int window = 1000;
};

// One attention node, with its tensors laid out as llama.cpp has them.
class Graph {
 public:
  static constexpr Int kHeads = 6;
  static constexpr Int kKvHeads = 2;
  static constexpr Int kDim = 64;
  static constexpr Int kKeys = 256;

  explicit Graph(const Layer& layer)
      : layer_(layer), context_(ggml_init({std::size_t{1} << 20, nullptr, true})) {
    ggml_context* c = context_.get();
    const auto by_token = [&](ggml_type type, Int heads, Int tokens, Int slots) {
      return ggml_permute(c, ggml_new_tensor_4d(c, type, kDim, heads, tokens, slots), 0, 2, 1, 3);
    };
    const auto cache = [&](ggml_type type) {
      return layer.picks_rows ? by_token(type, kKvHeads, layer.slots * kKeys, 1)
                              : by_token(type, kKvHeads, kKeys, layer.slots);
    };
    ggml_tensor* q = by_token(GGML_TYPE_F32, kHeads, layer.queries, layer.slots);
    ggml_tensor* k = cache(layer.k_type);
    ggml_tensor* v = layer.latent ? ggml_view_4d(c, k, 32, k->ne[1], k->ne[2], k->ne[3], k->nb[1],
                                                 k->nb[2], k->nb[3], 0)
                                  : cache(layer.v_type);
    ggml_tensor* mask = ggml_new_tensor_4d(c, GGML_TYPE_F16, kKeys, layer.queries, 1, layer.slots);
    node = layer.picks_rows
               ? ggml_flash_attn_ext_rows(c, q, k, v, mask,
                                          ggml_new_tensor_2d(c, GGML_TYPE_I32, kKeys, layer.slots),
                                          0.125F, layer.max_bias, layer.soft_cap)
               : ggml_flash_attn_ext(c, q, k, v, mask, 0.125F, layer.max_bias, layer.soft_cap);
    ggml_flash_attn_ext_add_sinks(
        node, layer.sinks ? ggml_new_tensor_1d(c, GGML_TYPE_F32, kHeads) : nullptr);
    graph = ggml_new_graph(c);
    ggml_build_forward_expand(graph, node);
    buffer_.reset(ggml_backend_alloc_ctx_tensors_from_buft(c, ggml_backend_cpu_buffer_type()));
    for (ggml_tensor* input : {q, k, v, node->src[4]}) {
      if (input != nullptr) {
        ggml_tensor* whole = input->view_src != nullptr ? input->view_src : input;
        std::vector<float> values(ggml_nelements(whole));
        std::ranges::generate(values, [&] { return static_cast<float>(random_.bell()); });
        ggml_quantize_chunk(whole->type, values.data(), whole->data, 0, ggml_nrows(whole),
                            whole->ne[0], nullptr);
      }
    }
    start_step(200, true);
  }

  // Fills the mask and the rows anew, in place. Slots get shorter one by one. With `in_order`, a
  // cell's position is its number and each slot's cells are consecutive.
  void start_step(Int length, bool in_order) {
    auto* mask = static_cast<ggml_fp16_t*>(node->src[3]->data);
    for (Int slot = 0; slot < layer_.slots; ++slot, length -= 30) {
      for (Int key = 0; key < kKeys; ++key) {
        const Int position = in_order ? key : (key + 77) % length;
        for (Int query = 0; query < layer_.queries; ++query) {
          const Int back = length - layer_.queries + query - position;
          const bool shown = key < length && back >= 0 && back < layer_.window;
          mask[(slot * layer_.queries + query) * kKeys + key] = ggml_fp32_to_fp16(
              static_cast<float>(!shown                ? kHidden
                                 : layer_.max_bias > 0 ? static_cast<double>(-back)
                                                       : 0));
        }
        if (layer_.picks_rows) {
          const Int row = in_order ? slot * kKeys + key : key * layer_.slots + slot;
          static_cast<std::int32_t*>(node->src[5]->data)[slot * kKeys + key] =
              key < length ? static_cast<std::int32_t>(row) : -1;
        }
      }
    }
  }

  // The relative L2 error of a backend's result. `change` is what a user's mod does to a score.
  double error_of(ggml_backend_t backend, double (*change)(double, Int) = nullptr) {
    auto* out = static_cast<float*>(node->data);
    std::fill_n(out, ggml_nelements(node), std::numeric_limits<float>::quiet_NaN());
    EXPECT_EQ(ggml_backend_graph_compute(backend, graph), GGML_STATUS_SUCCESS);
    double error = 0;
    double norm = 0;
    for (Int at = 0; at < layer_.slots * layer_.queries * kHeads; ++at) {
      for (const double exact :
           solve(at / kHeads / layer_.queries, at / kHeads % layer_.queries, at % kHeads, change)) {
        error += std::pow(*out++ - exact, 2);
        norm += exact * exact;
      }
    }
    return std::sqrt(error / norm);
  }

  ggml_tensor* node;
  ggml_cgraph* graph;

 private:
  std::vector<float> row(int input, Int slot, Int head, Int token) const {
    const ggml_tensor* tensor = node->src[input];
    const char* data = static_cast<const char*>(tensor->data) + token * tensor->nb[1] +
                       head * tensor->nb[2] + slot % tensor->ne[3] * tensor->nb[3];
    std::vector<float> values(tensor->ne[0]);
    if (tensor->type == GGML_TYPE_F32) {
      std::copy_n(reinterpret_cast<const float*>(data), values.size(), values.begin());
    } else {
      ggml_get_type_traits(tensor->type)->to_float(data, values.data(), tensor->ne[0]);
    }
    return values;
  }

  std::vector<double> solve(Int slot, Int query, Int head, double (*change)(double, Int)) const {
    constexpr double kSlopeSteps[kHeads] = {1, 2, 3, 4, 0.5, 1.5};
    const double slope = std::exp2(-layer_.max_bias * kSlopeSteps[head] / 4);
    const std::vector<float> q = row(0, slot, head, query);
    const std::vector<float> mask = row(3, slot, 0, query);
    std::vector<double> out(node->ne[0]);
    double total = layer_.sinks ? std::exp(double{row(4, 0, 0, 0)[head]}) : 0;
    for (Int key = 0; key < kKeys; ++key) {
      if (mask[key] == kHidden) {
        continue;
      }
      const Int cell = layer_.picks_rows
                           ? static_cast<std::int32_t*>(node->src[5]->data)[slot * kKeys + key]
                           : key;
      const std::vector<float> k = row(1, slot, head * kKvHeads / kHeads, cell);
      const std::vector<float> v = row(2, slot, head * kKvHeads / kHeads, cell);
      double score = std::inner_product(q.begin(), q.end(), k.begin(), 0.0, std::plus(),
                                        std::multiplies<double>()) /
                     8;
      score = layer_.soft_cap != 0 ? layer_.soft_cap * std::tanh(score / layer_.soft_cap) : score;
      score += slope * mask[key];
      const double weight = std::exp(change != nullptr ? change(score, head) : score);
      total += weight;
      for (std::size_t d = 0; d < out.size(); ++d) {
        out[d] += weight * v[d];
      }
    }
    for (double& value : out) {
      value = total > 0 ? value / total : 0;
    }
    return out;
  }

  Layer layer_;
  Random random_{1};
  ggml_context_ptr context_;
  ggml_backend_buffer_ptr buffer_;
};

// What float32's rounding leaves of any kernel.
constexpr double kExact = 1e-6;

TEST(Plugin, IsNoLessExactThanTheHost) {
  const ggml_backend_ptr plugin = start_plugin();
  const ggml_backend_ptr host(ggml_backend_cpu_init());
  for (const auto& [k, v] : {std::pair(GGML_TYPE_F32, GGML_TYPE_F32),
                             {GGML_TYPE_F16, GGML_TYPE_F16},
                             {GGML_TYPE_BF16, GGML_TYPE_BF16},
                             {GGML_TYPE_Q8_0, GGML_TYPE_Q8_0},
                             {GGML_TYPE_Q4_0, GGML_TYPE_Q4_0},
                             {GGML_TYPE_Q8_0, GGML_TYPE_F16},
                             {GGML_TYPE_F16, GGML_TYPE_Q4_0}}) {
    for (const Int queries : {1, 5, 70}) {
      for (Layer layer : {Layer{},
                          {.slots = 3, .picks_rows = true},
                          {.slots = 2, .window = 40},
                          {.latent = true, .soft_cap = 5},
                          {.sinks = true, .max_bias = 8}}) {
        layer.k_type = k;
        layer.v_type = v;
        layer.queries = queries;
        Graph graph(layer);
        ASSERT_TRUE(ggml_backend_supports_op(plugin.get(), graph.node));
        EXPECT_LE(graph.error_of(plugin.get()), std::max(graph.error_of(host.get()), kExact))
            << concat(ggml_type_name(k), " and ", ggml_type_name(v), ", ", queries, " queries, ",
                      layer.slots, " slots, cap ", layer.soft_cap, ", bias ", layer.max_bias);
      }
    }
  }
}

// As after a context shift, in a reused slot, or in a restored state.
TEST(Plugin, SeesAMaskAndRowsThatChangeInPlace) {
  const ggml_backend_ptr plugin = start_plugin();
  for (const Layer& layer : {Layer{},
                             {.queries = 40, .window = 90},
                             {.max_bias = 8},
                             {.queries = 3, .slots = 3, .picks_rows = true}}) {
    Graph graph(layer);
    for (const auto& [length, in_order] : {std::pair(200, true),
                                           {201, true},
                                           {201, false},
                                           {100, false},
                                           {256, true},
                                           {200, true}}) {
      graph.start_step(length, in_order);
      EXPECT_LE(graph.error_of(plugin.get()), kExact) << concat(layer.queries, " at ", length);
    }
  }
}

TEST(Plugin, ServesMoreKindsOfNodesThanItKeeps) {
  const ggml_backend_ptr plugin = start_plugin();
  for (Int step = 0; step < 24; ++step) {
    EXPECT_LE(Graph({.queries = 1 + step % 12}).error_of(plugin.get()), kExact) << step;
  }
}

TEST(Plugin, AllocatesNothingInSteadyState) {
  const ggml_backend_ptr plugin = start_plugin();
  Graph graph({.k_type = GGML_TYPE_Q8_0, .queries = 2, .slots = 3, .picks_rows = true});
  const auto steps = [&] {
    for (Int length = 200; length < 206; ++length) {
      graph.start_step(length, false);
      ggml_backend_graph_compute(plugin.get(), graph.graph);
      ggml_backend_graph_compute(plugin.get(), graph.graph);
    }
  };
  steps();
  EXPECT_EQ(count_allocations(steps), 0);
}

TEST(Plugin, DeclinesWhatItDoesNotKnowAndSaysWhy) {
  const Variable report("FLEXATTN_REPORT", "1");
  const ggml_backend_ptr plugin = start_plugin();
  const auto verdict = [&](const Layer& layer, void (*change)(ggml_tensor&)) {
    const Graph graph(layer);
    change(*graph.node);
    testing::internal::CaptureStderr();
    const bool taken = ggml_backend_supports_op(plugin.get(), graph.node);
    return concat(taken ? "yes " : "no ", testing::internal::GetCapturedStderr());
  };
  EXPECT_EQ(verdict({.sinks = true}, [](ggml_tensor&) {}),
            "yes flexattn: takes attention with queries 6 x 64 f32, keys 2 x 64 f16, values 2 x 64 "
            "f16, sinks\n");
  using testing::MatchesRegex;
  EXPECT_THAT(verdict({}, [](ggml_tensor& node) { node.src[6] = node.src[0]; }),
              MatchesRegex("no .*inputs.*"));
  EXPECT_THAT(verdict({}, [](ggml_tensor& node) { node.op_params[5] = 1; }),
              MatchesRegex("no .*parameters.*"));
  EXPECT_THAT(verdict({.k_type = GGML_TYPE_Q5_0}, [](ggml_tensor&) {}),
              MatchesRegex("no .*q5_0.*"));
}

// The calls with which llama.cpp makes a context and tries flash attention out.
TEST(Plugin, LeavesTheHostsTrialGraphsAlone) {
  const ggml_backend_ptr plugin = start_plugin();
  ASSERT_NE(ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(device()),
                                              "ggml_backend_set_n_threads"),
            nullptr);
  const Graph graph({});
  EXPECT_FALSE(ggml_backend_supports_op(plugin.get(), graph.node));
  ggml_backend_synchronize(plugin.get());
  EXPECT_TRUE(ggml_backend_supports_op(plugin.get(), graph.node));
}

TEST(Plugin, AppliesAUsersMods) {
  const Variable score("FLEXATTN_SCORE_MOD", "score * (1 + h / 8)");
  const Variable mask("FLEXATTN_MASK_MOD", "h != 2");
  const ggml_backend_ptr plugin = start_plugin();
  const auto change = [](double value, Int head) {
    return head == 2 ? kHidden : value * (1 + static_cast<double>(head) / 8);
  };
  for (const Layer& layer : {Layer{}, {.queries = 70, .max_bias = 8, .soft_cap = 5}}) {
    EXPECT_LE(Graph(layer).error_of(plugin.get(), change), kExact);
  }

  // The host's kernel would leave them out.
  const Graph unknown({.k_type = GGML_TYPE_Q5_0});
  EXPECT_TRUE(ggml_backend_supports_op(plugin.get(), unknown.node));
  testing::internal::CaptureStderr();
  EXPECT_EQ(ggml_backend_graph_compute(plugin.get(), unknown.graph), GGML_STATUS_FAILED);
  EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("with a mod"));

  const Graph regrouped({});
  ggml_set_name(regrouped.node, "msa_fattn-3");
  testing::internal::CaptureStderr();
  EXPECT_EQ(ggml_backend_graph_compute(plugin.get(), regrouped.graph), GGML_STATUS_FAILED);
  EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("reads h"));
}

TEST(Plugin, ABadSettingStopsItAtTheStart) {
  for (const auto& [name, value, words] :
       {std::tuple("FLEXATTN_SCORE_MOD", "score + * 2", "column 9"),
        {"FLEXATTN_MASK_MOD", "q - kv < 128", "position"},
        {"FLEXATTN_PRODUCTS", "int4", "exact, bf16 or int8"}}) {
    const Variable variable(name, value);
    testing::internal::CaptureStderr();
    EXPECT_EQ(start_plugin(), nullptr);
    EXPECT_THAT(testing::internal::GetCapturedStderr(),
                testing::AllOf(HasSubstr(name), HasSubstr(words)));
  }
}

}  // namespace
}  // namespace flexattn::test
