#include "layer/families.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "flexattn/masks.h"
#include "flexattn/scores.h"
#include "layer/recipe_builder.h"

namespace flexattn::layer {
namespace {

using io::Json;
using Kind = Json::Kind;

// The last of each `period` layers is a full one.
LayerPattern full_every(std::int64_t period) {
  return [period](int layer) { return (layer + 1) % period != 0; };
}

Json rope_object(const char* type, std::initializer_list<std::pair<const char*, double>> numbers) {
  Json object{.kind = Kind::object};
  object.items.push_back({.kind = Kind::text, .text = type, .key = "rope_type"});
  for (const auto& [name, value] : numbers) {
    object.items.push_back({.kind = Kind::number, .number = value, .key = name});
  }
  return object;
}

// ---- Llama, and those that differ little from it

void llama(RecipeBuilder& b) {
  b.biases();
  b.rotate();
}

void granite(RecipeBuilder& b) {
  llama(b);
  b.recipe.config.scale = b.fields.positive("attention_multiplier", 1);
}

void smollm3(RecipeBuilder& b) {
  llama(b);
  if (!b.has_rope(b.layer)) {
    b.recipe.config.rotary = {};
  }
  const auto window = b.fields.count("sliding_window");
  const bool in_use = b.fields.flag("use_sliding_window", false) && window;
  b.slide(b.is_local(b.layer, [&](int i) { return in_use && !b.has_rope(i); }), window);
}

void llama4(RecipeBuilder& b) {
  llama(b);
  LayerConfig& config = b.recipe.config;
  config.rotary.layout = RotaryLayout::interleaved;
  const bool normed = b.fields.flag("use_qk_norm", true);
  const bool sharpens = b.fields.flag("attn_temperature_tuning", true);
  const double factor = b.fields.number("attn_scale", 0.1).value_or(0);
  const std::int64_t period = b.fields.size("floor_scale", 8192);
  if (!b.has_rope(b.layer)) {
    config.rotary = {};
    if (sharpens) {
      b.sharpen(factor, period, 1);
    }
  } else if (normed) {
    // The model's norm follows the rotation, which keeps a head's length but for its factor.
    b.norms(QkNorm::unweighted, 1e-5);
    config.norm.eps /= config.rotary.factor * config.rotary.factor;
    config.rotary.factor = 1;
  }
  const auto chunk = b.fields.count("attention_chunk_size", 8192);
  if (b.is_local(b.layer, [&](int i) { return chunk && b.has_rope(i); }, "chunked_attention")) {
    b.recipe.reach.window = b.fields.size("attention_chunk_size", 8192);
    config.mask_mod = masks::causal() & masks::chunked(chunk.value_or(0));
  }
}

void starcoder2(RecipeBuilder& b) {
  b.recipe.qkv_bias = b.recipe.output_bias = b.fields.flag("use_bias", true);
  b.fields.skip("scale_attn_weights");
  b.slide_everywhere({});
  b.rotate();
}

// ---- Mistral

void mistral(RecipeBuilder& b) {
  const auto window = b.fields.count("sliding_window", 4096);
  b.slide(b.is_local(b.layer, [&](int) { return window.has_value(); }), window);
  b.rotate();
}

void mixtral(RecipeBuilder& b) {
  b.slide_everywhere({});
  b.rotate();
}

void ministral3(RecipeBuilder& b) {
  b.slide_everywhere({});
  const Json usual = rope_object("yarn", {{"rope_theta", 1e6},
                                          {"factor", 16},
                                          {"original_max_position_embeddings", 16384},
                                          {"mscale", 1},
                                          {"mscale_all_dim", 1},
                                          {"llama_4_scaling_beta", 0.1}});
  ConfigFields parameters = shared_rope_parameters(b.fields, &usual);
  const RopeContext context = b.rope_context();
  const std::int64_t period = parameters.size("original_max_position_embeddings");
  b.sharpen(parameters.number("llama_4_scaling_beta").value_or(0),
            context.original_length.value_or(period), 0);
  b.recipe.config.rotary = read_rotary(parameters, context);
}

// ---- Qwen

std::optional<std::int64_t> qwen_window(RecipeBuilder& b) {
  const auto window = b.fields.count("sliding_window", 4096, 0);
  return b.fields.flag("use_sliding_window", false) ? window : std::nullopt;
}

void slide_in_later_layers(RecipeBuilder& b) {
  const auto window = qwen_window(b);
  const std::int64_t first = b.fields.count("max_window_layers", 28, 0).value_or(0);
  b.slide(b.is_local(b.layer, [&](int i) { return window && i >= first; }), window);
}

void qwen2(RecipeBuilder& b) {
  b.recipe.qkv_bias = true;
  b.fields.skip("attention_bias");
  slide_in_later_layers(b);
  b.rotate();
}

void qwen2_moe(RecipeBuilder& b) {
  b.recipe.qkv_bias = b.fields.flag("qkv_bias", true);
  const auto window = qwen_window(b);
  const std::int64_t end = b.fields.count("max_window_layers", 28, 0).value_or(0);
  b.slide(b.is_local(b.layer, [&](int i) { return window && i % 2 == 0 && i < end; }), window);
  b.rotate();
}

void qwen3(RecipeBuilder& b) {
  llama(b);
  b.norms(QkNorm::per_head, 1e-6);
  slide_in_later_layers(b);
}

void qwen3_moe(RecipeBuilder& b) {
  llama(b);
  b.norms(QkNorm::per_head, 1e-6);
  const auto window = qwen_window(b);
  b.slide(window.has_value(), window);
}

// ---- Gemma

void scale_queries(RecipeBuilder& b) {
  b.recipe.config.scale = 1 / std::sqrt(b.fields.positive("query_pre_attn_scalar", 256));
}

void gemma2(RecipeBuilder& b) {
  llama(b);
  scale_queries(b);
  b.slide(b.is_local(b.layer, full_every(2)), b.fields.count("sliding_window", 4096));
  b.fields.skip("sliding_window_size");  // The released checkpoints repeat the window here.
  if (b.fields.number("attn_logit_softcapping", 50)) {
    b.recipe.config.score_mod = scores::softcap(b.fields.positive("attn_logit_softcapping", 50));
  }
}

void rotate_as_gemma3(RecipeBuilder& b, bool slides) {
  RopeContext context = b.rope_context();
  const auto local_theta = b.fields.number("rope_local_base_freq", 1e4);
  context.theta = slides ? local_theta : context.theta;
  b.rotate_by_type(slides, context);
}

void gemma3(RecipeBuilder& b) {
  b.biases();
  b.norms(QkNorm::per_head, 1e-6);
  b.recipe.config.norm.one_plus_weight = true;
  scale_queries(b);
  b.fields.skip("_sliding_window_pattern");  // Saved beside the `layer_types` that it gave.
  const bool slides = b.is_local(b.layer, full_every(b.fields.size("sliding_window_pattern", 6)));
  rotate_as_gemma3(b, b.slide(slides, b.fields.count("sliding_window", 4096)));
}

// Gemma 3n and 4. Each of the last layers reads the keys of the last earlier one of its type.
void norm_and_share_values(RecipeBuilder& b, const LayerPattern& slides, int missing_shared) {
  b.biases();
  b.norms(QkNorm::per_head, 1e-6);
  b.recipe.config.scale = 1;
  b.fields.skip("query_pre_attn_scalar");  // Some checkpoints have it, and no model reads it.
  b.slide(slides(b.layer), b.fields.count("sliding_window", 512));
  const std::int64_t own =
      b.layers - b.fields.count("num_kv_shared_layers", missing_shared, 0).value_or(0);
  b.recipe.v_norm = b.layer < own;
  b.recipe.config.shares_kv = b.layer >= own;
  for (int i = 0; b.layer >= own && i < own; ++i) {
    b.recipe.reach.kv_source = slides(i) == slides(b.layer) ? i : b.recipe.reach.kv_source;
  }
  if (b.recipe.config.shares_kv && !b.recipe.reach.kv_source) {
    b.fields.refuse("num_kv_shared_layers",
                    concat("which leaves no layer whose keys layer ", b.layer, " could read"));
  }
}

void gemma3n(RecipeBuilder& b) {
  norm_and_share_values(b, [&](int i) { return b.is_local(i, full_every(5)); }, 15);
  rotate_as_gemma3(b, b.recipe.reach.window.has_value());
}

// Its keys are layers' numbers, which may have leading zeros.
void read_per_layer_heads(RecipeBuilder& b) {
  ConfigFields all = b.fields.object("per_layer_config");
  for (const Json& member : all.members()) {
    int number = -1;
    std::from_chars(member.key.data(), member.key.data() + member.key.size(), number);
    if (number == b.layer) {
      ConfigFields own = all.object(member.key);
      LayerConfig& config = b.recipe.config;
      config.qk_dim = own.size("head_dim", config.qk_dim);
      config.kv_heads = own.size("num_key_value_heads", config.kv_heads);
      own.skip("intermediate_size");
      own.refuse_unread(b.family.model_type);
    }
  }
}

void gemma4(RecipeBuilder& b) {
  norm_and_share_values(
      b, [&](int i) { return b.is_local(i, full_every(6)) && i + 1 < b.layers; }, 0);
  // With "vision", text is causal still.
  if (b.fields.text("use_bidirectional_attention").value_or("vision") != "vision") {
    b.fields.refuse("use_bidirectional_attention", "but only causal models are implemented");
  }
  const bool slides = b.recipe.reach.window.has_value();
  const bool keys_are_values = b.fields.flag("attention_k_eq_v", false) && !slides;
  if (keys_are_values) {
    b.recipe.names.v = b.recipe.names.k;
  }
  LayerConfig& config = b.recipe.config;
  const auto global_dim = b.fields.count("global_head_dim", 512);
  const auto global_heads = b.fields.count("num_global_key_value_heads");
  if (b.fields.mentions("per_layer_config")) {
    read_per_layer_heads(b);
  } else if (!slides) {
    config.qk_dim = global_dim.value_or(config.qk_dim);
    config.kv_heads = keys_are_values && global_heads ? global_heads : config.kv_heads;
  }

  // It has no old form of the rotary fields.
  const RopeContext context{
      .model_type = b.family.model_type,
      .head_dim = config.qk_dim,
      .max_positions = b.fields.size("max_position_embeddings", b.family.max_positions)};
  if (b.fields.find("rope_scaling", Kind::object) != nullptr) {
    b.fields.refuse("rope_scaling", "but this model has only 'rope_parameters'");
  }
  if (b.fields.find("rope_parameters", Kind::object) != nullptr) {
    b.rotate_by_type(slides, context);
  } else {
    const Json usual = slides ? rope_object("default", {{"rope_theta", 1e4}})
                              : rope_object("proportional",
                                            {{"rope_theta", 1e6}, {"partial_rotary_factor", 0.25}});
    b.rotate(context, &usual);
  }
}

// ---- Models that turn a part of each head

void phi(RecipeBuilder& b) {
  b.recipe.names.output = "dense";
  b.recipe.qkv_bias = b.recipe.output_bias = true;
  b.rotate(b.partial_rope_context(0.5));
}

void phi3(RecipeBuilder& b) {
  b.recipe.names = {.q = "", .k = "", .v = ""};
  b.slide_everywhere({});
  // Phi-4-mini has it. 1 makes every layer a full one.
  if (b.fields.number("full_attn_mod").value_or(1) != 1) {
    b.fields.refuse("full_attn_mod", "but only 1 is implemented");
  }
  RopeContext context = b.partial_rope_context(1);
  context.original_length = b.fields.size("original_max_position_embeddings", 4096);
  context.yarn_is_longrope = true;
  b.rotate(context);
}

void gpt_neox(RecipeBuilder& b) {
  b.recipe.names = {.q = "", .k = "", .v = "", .qkv = "query_key_value", .output = "dense"};
  b.recipe.rows_by_head = true;
  b.biases(true);
  RopeContext context = b.rope_context("rotary_emb_base");
  context.partial = b.fields.number("rotary_pct", 0.25).value_or(1);
  context.allows_partial = true;
  // Some versions of the transformers library save both spellings.
  ConfigFields parameters = shared_rope_parameters(b.fields);
  const auto check_same = [&](const char* name, std::optional<double> old, const char* old_name) {
    const auto value = parameters.number(name, old);
    if (b.fields.number(name, value) != value) {
      b.fields.refuse(name, concat("but '", old_name, "' counts, and differs"));
    }
  };
  check_same("rope_theta", context.theta, "rotary_emb_base");
  check_same("partial_rotary_factor", context.partial, "rotary_pct");
  b.rotate(context);
}

void stablelm(RecipeBuilder& b) {
  b.recipe.qkv_bias = b.fields.flag("use_qkv_bias", false);
  b.rotate(b.partial_rope_context(0.25));
}

void glm(RecipeBuilder& b) {
  b.recipe.qkv_bias = b.fields.flag("attention_bias", true);
  b.rotate(b.partial_rope_context(0.5));
  b.recipe.config.rotary.layout = RotaryLayout::interleaved;
}

// ---- The rest

void gpt_oss(RecipeBuilder& b) {
  b.biases(true);
  b.recipe.sinks = true;
  b.slide(b.is_local(b.layer, full_every(2)), b.fields.count("sliding_window", 128));
  const Json usual = rope_object(
      "yarn", {{"factor", 32}, {"truncate", 0}, {"original_max_position_embeddings", 4096}});
  b.rotate(b.rope_context(), &usual);
}

void olmo2(RecipeBuilder& b) {
  llama(b);
  b.norms(QkNorm::whole, 1e-5);
}

void olmo3(RecipeBuilder& b) {
  b.biases();
  b.norms(QkNorm::whole, 1e-5);
  const bool slides =
      b.slide(b.is_local(b.layer, full_every(4)), b.fields.count("sliding_window", 4096));
  const RopeContext context = b.rope_context();
  if (slides && context.theta != b.family.rope_theta) {
    b.fields.refuse("rope_theta",
                    "which only some versions of the transformers library apply to sliding layers: "
                    "give 'rope_parameters' instead");
  }
  b.rotate_by_type(slides, context);
}

void cohere(RecipeBuilder& b) {
  llama(b);
  b.recipe.config.rotary.layout = RotaryLayout::interleaved;
}

void cohere2(RecipeBuilder& b) {
  cohere(b);
  // The released checkpoints describe the same embedding again in these.
  for (const char* name : {"_sliding_window_pattern", "position_embedding_type", "rotary_pct"}) {
    b.fields.skip(name);
  }
  const bool slides = b.is_local(b.layer, full_every(b.fields.size("sliding_window_pattern", 4)));
  if (!b.slide(slides, b.fields.count("sliding_window", 4096))) {
    b.recipe.config.rotary = {};
  }
}

// Type, recipe, layers, hidden size, heads, KV heads, head size, positions, theta.
constexpr auto kFamilies = std::to_array<Family>({
    {"cohere", cohere, 40, 8192, 64, 0, 0, 8192, 5e5},
    {"cohere2", cohere2, 40, 8192, 64, 0, 0, 8192, 1e4},
    {"gemma", llama, 28, 3072, 16, 16, 256, 8192, 1e4},
    {"gemma2", gemma2, 26, 2304, 8, 4, 256, 8192, 1e4},
    {"gemma3_text", gemma3, 26, 2304, 8, 4, 256, 131072, 1e6},
    {"gemma3n_text", gemma3n, 35, 2048, 8, 2, 256, 32768, 1e6},
    {"gemma4_text", gemma4, 30, 2304, 8, 4, 256, 131072, 0},
    {"glm", glm, 40, 4096, 32, 2, 128, 131072, 1e4},
    {"glm4", glm, 40, 4096, 32, 2, 128, 131072, 1e4},
    {"gpt_neox", gpt_neox, 44, 6144, 64, 0, 0, 2048, 1e4, "attention"},
    {"gpt_oss", gpt_oss, 36, 2880, 64, 8, 64, 131072, 1.5e5},
    {"granite", granite, 32, 4096, 32, 0, 0, 2048, 1e4},
    {"granitemoe", granite, 32, 4096, 32, 0, 0, 2048, 1e4},
    {"llama", llama, 32, 4096, 32, 0, 0, 2048, 1e4},
    {"llama4_text", llama4, 48, 5120, 40, 8, 128, 131072, 5e5},
    {"ministral", mistral, 32, 4096, 32, 8, 0, 131072, 1e4},
    {"ministral3", ministral3, 34, 4096, 32, 8, 128, 262144, 1e4},
    {"mistral", mistral, 32, 4096, 32, 8, 0, 131072, 1e4},
    {"mixtral", mixtral, 32, 4096, 32, 8, 0, 131072, 1e6},
    {"olmo", llama, 32, 4096, 32, 0, 0, 2048, 1e4},
    {"olmo2", olmo2, 32, 4096, 32, 0, 0, 2048, 1e4},
    {"olmo3", olmo3, 32, 4096, 32, 0, 0, 2048, 5e5},
    {"olmoe", olmo2, 16, 2048, 16, 0, 0, 4096, 1e4},
    {"phi", phi, 24, 2048, 32, 0, 0, 2048, 1e4},
    {"phi3", phi3, 32, 3072, 32, 0, 0, 4096, 1e4},
    {"qwen2", qwen2, 32, 4096, 32, 32, 0, 32768, 1e4},
    {"qwen2_moe", qwen2_moe, 24, 2048, 16, 16, 0, 32768, 1e4},
    {"qwen3", qwen3, 32, 4096, 32, 32, 128, 32768, 1e4},
    {"qwen3_moe", qwen3_moe, 24, 2048, 32, 4, 0, 32768, 1e4},
    {"smollm3", smollm3, 36, 2048, 16, 4, 0, 32768, 2e6},
    {"stablelm", stablelm, 32, 2560, 32, 32, 0, 4096, 1e4},
    {"starcoder2", starcoder2, 30, 3072, 24, 2, 0, 4096, 1e4},
});

}  // namespace

const Family* find_family(std::string_view model_type) {
  const auto* found = std::ranges::find(kFamilies, model_type, &Family::model_type);
  return found != kFamilies.end() ? found : nullptr;
}

std::string family_names() {
  std::string names;
  for (const Family& family : kFamilies) {
    names += concat(names.empty() ? "" : ", ", family.model_type);
  }
  return names;
}

Recipe recipe_of(const Family& family, ConfigFields& fields, int layer, int layers) {
  RecipeBuilder builder(family, fields, layer, layers);
  family.describe(builder);
  return builder.finish();
}

}  // namespace flexattn::layer
