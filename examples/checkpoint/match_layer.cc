// examples/checkpoint/match_layer.cc: loads one attention layer of a real checkpoint, runs a
// prefill and some decode steps, and compares each with what the transformers library made of them.
//
//   files=$(python examples/save_layer.py record recording.safetensors)
//   build/match_layer recording.safetensors $files
#include <flexattn/flexattn.h>

#include <cmath>
#include <cstdio>
#include <string>
#include <vector>

namespace fa = flexattn;

namespace {

double relative_error(const fa::Tensor& actual, const fa::Tensor& exact) {
  double error = 0, norm = 0;
  for (std::int64_t token = 0; token < exact.size(0); ++token) {
    for (std::int64_t i = 0; i < exact.size(1); ++i) {
      error += std::pow(actual.get({token, i}) - exact.get({token, i}), 2);
      norm += std::pow(exact.get({token, i}), 2);
    }
  }
  return std::sqrt(error / norm);
}

// Besides its tensors, the recording has the numbers that a server would take from config.json.
double number(const fa::SafetensorsFile& recording, const char* name) {
  return recording.read(name).get({});
}
std::int64_t count(const fa::SafetensorsFile& recording, const char* name) {
  return std::llround(number(recording, name));
}

fa::AttentionLayer load_layer(const fa::SafetensorsFile& recording,
                              const std::vector<fa::SafetensorsFile>& checkpoint) {
  const std::int64_t window = count(recording, "window");
  return fa::AttentionLayer::load(
      checkpoint, "model.layers." + std::to_string(count(recording, "layer")) + ".self_attn.",
      {.heads = count(recording, "heads"),
       .kv_heads = count(recording, "kv_heads"),
       .qk_dim = count(recording, "dim"),
       .norm = {.eps = number(recording, "eps"),
                .one_plus_weight = count(recording, "one_plus_weight") != 0},
       .rotary = {.frequencies = recording.read("frequencies"),
                  .factor = number(recording, "rotary_factor")},
       .mask_mod = window > 0 ? fa::masks::sliding_window(window) : fa::masks::causal(),
       .scale = number(recording, "scale")});
}

// With activations and a cache of `dtype`. Every step must be within `limit`.
bool matches(const fa::AttentionLayer& layer, const fa::SafetensorsFile& recording, fa::DType dtype,
             double limit) {
  const fa::Tensor x = recording.read("x").to(dtype);
  const fa::Tensor expected = recording.read("expected");
  const fa::Tensor out = fa::Tensor::empty(dtype, expected.sizes());
  const std::int64_t tokens = x.size(0);
  const std::int64_t prefill = count(recording, "prefill");
  fa::KvCache cache({.groups = {{.layers = {0}, .pages = tokens / 32 + 1}},
                     .kv_heads = count(recording, "kv_heads"),
                     .qk_dim = layer.config().qk_dim,
                     .dtype = dtype});
  const fa::SequenceId sequence = cache.add();

  bool ok = true;
  const auto step = [&](std::int64_t begin, std::int64_t end) {
    const fa::Append append{sequence, end - begin};
    cache.reserve({&append, 1});
    layer.forward(x.slice(0, begin, end), fa::LayerStep::of(cache, 0), out.slice(0, begin, end));
    const double error = relative_error(out.slice(0, begin, end), expected.slice(0, begin, end));
    ok = ok && error <= limit;
    return error;
  };
  const double prefill_error = step(0, prefill);
  double worst_step = 0;
  for (std::int64_t token = prefill; token < tokens; ++token) {
    worst_step = std::fmax(worst_step, step(token, token + 1));
  }
  std::printf("%-4s prefill of %d: %.1e, worst of %d decode steps: %.1e, limit %.0e: %s\n",
              std::string(to_string(dtype)).c_str(), static_cast<int>(prefill), prefill_error,
              static_cast<int>(tokens - prefill), worst_step, limit, ok ? "ok" : "MISMATCH");
  return ok;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3) {
    std::fprintf(stderr, "usage: match_layer RECORDING CHECKPOINT_FILE...\n");
    return 2;
  }
  try {
    const auto recording = fa::SafetensorsFile::open(argv[1]);
    std::vector<fa::SafetensorsFile> checkpoint;
    for (int i = 2; i < argc; ++i) {
      checkpoint.push_back(fa::SafetensorsFile::open(argv[i]));
    }
    const fa::AttentionLayer layer = load_layer(recording, checkpoint);
    std::printf("relative L2 error against transformers in float32\n");
    // The recording's rotary angles are float32, which accounts for most of the first limit.
    const bool f32 = matches(layer, recording, fa::DType::f32, 1e-4);
    const bool bf16 = matches(layer, recording, fa::DType::bf16, 2e-2);
    return f32 && bf16 ? 0 : 1;
  } catch (const fa::Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 2;
  }
}
