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

void tree() {
  auto [cache, id] = Served(3, 1);
  const int group = 0;
#include "blocks/serving_4.cpp"
  expect(static_cast<double>(cache.length(id)), 6);
}

void merging() {
  const fa::Tensor near_out = zeros({4, 1, 8}), far_out = counting({4, 1, 8});
  const fa::Tensor near_lse = zeros({4, 1}), far_lse = zeros({4, 1});
  const fa::Tensor sinks = zeros({1}), out = zeros({4, 1, 8});
#include "blocks/serving_5.cpp"
  expect(out.get({3, 0, 0}), 1);
}

void pruning() {
  const fa::Tensor weight = counting({128, 128});
#include "blocks/frozen-weights_2.cpp"
  expect(frozen.sparsity(), 75);
}

void freezing_a_model() {
  const fa::Tensor weight = counting({16, 16});
  fa::save_safetensors("model.safetensors", {{"q", weight}, {"k", weight}, {"head", weight}});
#include "blocks/frozen-weights_3.cpp"
  expect(qk.unpack().get({31, 0}), 15);
  expect(static_cast<double>(report.freed_bytes), 3 * 16 * 16 * 4);
}

// A layer of width 16 whose output is 1, whatever its input is.
std::string checkpoint() {
  const std::string folder = "checkpoint", prefix = "model.layers.0.self_attn.";
  std::filesystem::create_directory(folder);
  std::ofstream(folder + "/config.json") << R"({"model_type": "llama", "hidden_size": 16,
      "num_hidden_layers": 1, "num_attention_heads": 2, "attention_bias": true})";
  std::map<std::string, fa::Tensor> tensors;
  for (const std::string name : {"q", "k", "v", "o"}) {
    tensors[prefix + name + "_proj.weight"] = zeros({16, 16});
    tensors[prefix + name + "_proj.bias"] = std::vector<float>(16, name == "o" ? 1 : 0);
  }
  fa::save_safetensors(folder + "/model.safetensors", tensors);
  return folder;
}

void loading_a_checkpoint() {
  const std::string folder = checkpoint();
  const fa::Tensor x = counting({3, 16}), out = zeros(x.sizes());
#include "blocks/frozen-weights_4.cpp"
  expect(out.get({2, 0}), 3);
}

void planning_layers() {
  const std::vector<fa::AttentionLayer> layers(2, fa::AttentionLayer::load(checkpoint(), 0));
  fa::KvCache cache({.groups = {{.layers = {0, 1}, .pages = 1}}, .kv_heads = 2, .qk_dim = 8});
  const std::vector<fa::Append> step = {{cache.add(), 3}};
  const fa::Tensor x = counting({3, 16});
#include "blocks/frozen-weights_5.cpp"
  expect(x.get({2, 0}), 4);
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
  for (const auto run : {packed_keys, own_pages, tree, merging, pruning, freezing_a_model,
                         loading_a_checkpoint, planning_layers}) {
    run();
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
