// Runs the manual's C++ blocks that are not whole programs. Each function sets the scene for one,
// includes it, and checks what it did. blocks/PAGE_N.cpp is the Nth `cpp` block of docs/PAGE.md.
//
// Queries and keys are zero, so attention gives the mean of the visible values.

#include <flexattn/flexattn.h>

#include <cmath>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

namespace fa = flexattn;

// NOLINTBEGIN(bugprone-suspicious-include): including source is this file's job.
namespace {

void expect(double actual, double expected, int line = __builtin_LINE()) {
  if (!(std::abs(actual - expected) < 1e-3)) {
    throw std::runtime_error("line " + std::to_string(line) + ": got " + std::to_string(actual) +
                             ", not " + std::to_string(expected));
  }
}

fa::Tensor zeros(const fa::Dims& sizes) { return fa::Tensor::zeros(fa::DType::f32, sizes); }

// Each element is its index along `dim`.
fa::Tensor counting(const fa::Dims& sizes, int dim = 0) {
  std::vector<float> indices(sizes[dim]);
  std::iota(indices.begin(), indices.end(), 0.0F);
  fa::Tensor line(indices);
  for (int later = dim + 1; later < sizes.size(); ++later) {
    line = line.unsqueeze(1);
  }
  return line.expand(sizes).to(fa::DType::f32);
}

// Two layers of one sequence, in a step that has written its first `tokens` tokens.
struct Served {
  Served(std::int64_t tokens, std::int64_t kv_heads)
      : cache({.groups = {{.layers = {0, 1}, .pages = 4}}, .kv_heads = kv_heads, .qk_dim = 8}),
        id(cache.add()) {
    cache.reserve(std::vector<fa::Append>{{id, tokens}});
    for (const int layer : {0, 1}) {
      cache.write(layer, zeros({tokens, kv_heads, 8}), counting({tokens, kv_heads, 8}));
    }
  }

  fa::KvCache cache;
  fa::SequenceId id;
};

void mods() {
  const std::vector<int> doc_ids = {0, 0, 1, 1};
  const std::vector<float> slope_values = {0.5F};
#include "blocks/mods_1.cpp"
  const fa::Tensor x = zeros({1, 1, 4, 8}), out = zeros(x.sizes());
  for (const fa::MaskMod& mask : {packed, parsed, ready_made}) {
    fa::attention(x, x, counting(x.sizes(), 2), out, {.score_mod = alibi, .mask_mod = mask});
    expect(out.get({0, 0, 3, 0}), 2 + 1 / (1 + std::exp(-0.5)));
  }
}

void block_masks() {
  const int n = 4;
  const std::vector<int> doc_ids = {0, 0, 1, 1};
  const fa::Tensor q = zeros({1, 1, n, 8}), k = zeros(q.sizes()), v = counting(q.sizes(), 2);
  const fa::Tensor out = zeros(q.sizes());
#include "blocks/block-masks_1.cpp"
  expect(out.get({0, 0, 3, 0}), 2.5);
}

void ragged_batch() {
  const Served served(5, 1);
  const fa::Tensor q = zeros({5, 2, 8}), out = zeros(q.sizes());
  const fa::KeyValues& key_values = served.cache.layer(0);
  const fa::RaggedBatch batch = served.cache.batch(0);
#include "blocks/serving_1.cpp"
  expect(out.get({3, 1, 0}), 1.5);
}

void packed_keys() {
  const fa::Tensor q = zeros({5, 1, 8}), k = zeros(q.sizes()), v = counting(q.sizes());
  const fa::Tensor out = zeros(q.sizes());
  const std::vector<int> cumulative_lengths = {0, 2, 5};
#include "blocks/serving_2.cpp"
  expect(out.get({2, 0, 0}), 3);
}

void own_pages() {
  const auto k_pages = fa::Tensor::zeros(fa::DType::i8, {2, 1, 4, 8});
  const auto v_pages = fa::Tensor::zeros(fa::DType::i8, {2, 1, 4, 8});
  const fa::Tensor k_scales = zeros({2, 1, 4}), v_scales = zeros({2, 1, 4});
  const fa::Tensor k = zeros({3, 1, 8}), v = counting(k.sizes());
  const std::vector<int> slots = {0, -1, 6};
#include "blocks/serving_3.cpp"
  expect(v_pages.get({1, 0, 2, 0}) * v_scales.get({1, 0, 2}), 2);
}

void cache_step() {
  const fa::Tensor q = zeros({301, 8, 128}), k = zeros(q.sizes()), v = counting(q.sizes());
  const fa::Tensor out = zeros(q.sizes());
  const fa::AttentionOptions options{.mask_mod = fa::masks::causal()};
#include "blocks/serving_4.cpp"
  expect(out.get({100, 0, 0}), 50);
  expect(out.get({300, 0, 0}), 300);
}

void tree() {
  auto [cache, id] = Served(3, 1);
  const int group = 0;
#include "blocks/serving_5.cpp"
  expect(static_cast<double>(cache.length(id)), 6);
}

void merging() {
  const fa::Tensor near_out = zeros({4, 1, 8}), far_out = counting({4, 1, 8});
  const fa::Tensor near_lse = zeros({4, 1}), far_lse = zeros({4, 1});
  const fa::Tensor sinks = zeros({1}), out = zeros({4, 1, 8});
#include "blocks/serving_6.cpp"
  expect(out.get({3, 0, 0}), 1);
}

void plans() {
  const auto [cache, id] = Served(3, 1);
  const int group = 0;
  const std::vector<int> layers = {0, 1};
  const std::vector<fa::Tensor> sinks = {zeros({2}), zeros({2})};
  const fa::Tensor q = zeros({3, 2, 8}), out = zeros(q.sizes());
  const fa::AttentionOptions options;
  fa::Plan plan;
  std::vector<std::byte> workspace(
      fa::Plan(q, cache.layer(0), cache.batch(group)).workspace_bytes());
#include "blocks/serving_7.cpp"
  expect(out.get({0, 0, 0}), 0.75);
}

void pruning() {
  const fa::Tensor weight = counting({128, 128});
#include "blocks/frozen-weights_2.cpp"
  expect(frozen.sparsity(), 75);
}

void loading_a_checkpoint() {
  const std::string folder = "checkpoint";
  std::filesystem::create_directory(folder);
  std::ofstream(folder + "/config.json") << R"({"model_type": "mistral", "hidden_size": 16,
      "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2})";
  std::map<std::string, fa::Tensor> tensors;
  for (const std::string name : {"q", "k", "v", "o"}) {
    tensors["model.layers.0.self_attn." + name + "_proj.weight"] = counting({16, 16});
  }
  fa::save_safetensors(folder + "/model.safetensors", tensors);
#include "blocks/layer_2.cpp"
  expect(static_cast<double>(cache.options().groups[0].window.value_or(0)), 4096);
}

void loading_a_layer() {
  const fa::Tensor weight = counting({16, 16});
  fa::save_safetensors("model.safetensors", {{"model.layers.5.self_attn.q_proj.weight", weight},
                                             {"model.layers.5.self_attn.k_proj.weight", weight},
                                             {"model.layers.5.self_attn.v_proj.weight", weight},
                                             {"model.layers.5.self_attn.o_proj.weight", weight}});
  const fa::LayerConfig config{.heads = 2, .qk_dim = 8};
#include "blocks/layer_3.cpp"
  expect(layer.weights().qkv.unpack().get({47, 0}), 15);
}

// These two need a GPU and the CUDA runtime, so they are only compiled.
[[maybe_unused]] void gpu_call(void* q_memory, void* stream, const fa::Tensor& k,
                               const fa::Tensor& v, const fa::Tensor& out) {
  const int batch = 1, heads = 1, length = 1, dim = 8;
  const fa::BlockMask mask;
#include "blocks/cuda_1.cpp"
}

[[maybe_unused]] void gpu_status(const fa::Plan& plan, const fa::Tensor& q, const fa::Tensor& k,
                                 const fa::Tensor& v, const fa::Tensor& out,
                                 const fa::Tensor& status,
                                 int (*cudaMemcpy)(void*, const void*, std::size_t, int),
                                 int cudaMemcpyDeviceToHost) {
#include "blocks/cuda_2.cpp"
}

}  // namespace
// NOLINTEND(bugprone-suspicious-include)

int main() try {
  for (const auto run : {mods, block_masks, ragged_batch, packed_keys, own_pages, cache_step, tree,
                         merging, plans, pruning, loading_a_checkpoint, loading_a_layer}) {
    run();
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
