#include "layer/agreement.h"

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "flexattn/masks.h"
#include "layer/model_config.h"

namespace flexattn::layer {
namespace {

template <class... Parts>
void agree(bool ok, const std::string& path, const Parts&... parts) {
  if (!ok) {
    fail(ErrorCode::invalid_argument, io::printable(path), " ", parts...);
  }
}

// Frequencies and scales are often computed in float32.
bool is_near(double a, double b) {
  return a == b || (std::isfinite(b) && std::abs(a - b) <= 1e-5 * std::abs(b));
}

bool is_near(const Tensor& a, const Tensor& b) {
  if (a.defined() != b.defined() || a.sizes() != b.sizes()) {
    return false;
  }
  for (std::int64_t i = 0; a.defined() && i < a.size(0); ++i) {
    if (!is_near(a.get({i}), b.get({i}))) {
      return false;
    }
  }
  return true;
}

// What the mods make of one score, or -inf if the mask hides it.
double score_after(const LayerConfig& config, std::int64_t q, std::int64_t kv, float score) {
  const float one = 1;
  float out = 0;
  float result = 0;
  const Dims sizes = {1, 1, 1, 1};
  attention(Tensor(&score, sizes), Tensor(&one, sizes), Tensor(&one, sizes), Tensor(&out, sizes),
            {.score_mod = config.score_mod,
             .mask_mod = config.mask_mod,
             .scale = 1,
             .lse = Tensor(&result, {1, 1, 1}),
             .q_offset = q,
             .kv_offset = kv,
             .execution = {.threads = 1, .backend = Backend::reference}});
  return result;
}

// Mods can say one thing in many ways, so this compares their values, around the window's edge and
// far beyond it. Returns the first query and key at which they differ.
std::optional<std::pair<std::int64_t, std::int64_t>> find_difference(const LayerConfig& a,
                                                                     const LayerConfig& b,
                                                                     std::int64_t window) {
  constexpr float kLargeScore = 40;
  const std::int64_t zero = 0;
  for (const std::int64_t q : {zero, window - 1, window, 2 * window + 1, 2 * window + 9'999'999}) {
    for (const std::int64_t kv : {q + 1, q, q - 1, q - window + 1, q - window, zero}) {
      if (kv >= 0 &&
          !is_near(score_after(a, q, kv, kLargeScore), score_after(b, q, kv, kLargeScore))) {
        return std::pair(q, kv);
      }
    }
  }
  return std::nullopt;
}

// A mod that reads tables, or a block mask, is the caller's own, and no attempt at the model's.
Reach check_mods(const LayerConfig& given, const Recipe& recipe, const std::string& path) {
  const LayerConfig& wanted = recipe.config;
  Reach reach = recipe.reach;
  const std::int64_t window = reach.window.value_or(2);
  const auto masks_differ = [&](const MaskMod& a, const MaskMod& b) {
    return find_difference({.mask_mod = a}, {.mask_mod = b}, window);
  };
  if (!given.block_mask.defined() && given.mask_mod.captures().empty()) {
    reach.mask_lacks_window = reach.window && !masks_differ(given.mask_mod, masks::causal()) &&
                              !masks_differ(wanted.mask_mod, masks::sliding_window(window));
    if (const auto at = masks_differ(given.mask_mod, wanted.mask_mod)) {
      agree(reach.mask_lacks_window, path, "gives the layer the mask ", wanted.mask_mod,
            ", but the config's differs at query ", at->first, " and key ", at->second);
    }
  }
  if (given.score_mod.captures().empty() &&
      find_difference({.score_mod = given.score_mod}, {.score_mod = wanted.score_mod}, window)) {
    agree(false, path, "gives the layer ",
          wanted.score_mod.defined() ? concat("the score mod ", wanted.score_mod) : "no score mod",
          ", but the config differs");
  }
  return reach;
}

void check_rotary_is(const Rotary& given, const Rotary& wanted, const std::string& path) {
  agree(given.frequencies.defined() == wanted.frequencies.defined(), path, "gives the layer ",
        wanted.frequencies.defined() ? "a rotary embedding, but the config has none"
                                     : "no rotary embedding, but the config has one");
  if (!wanted.frequencies.defined()) {
    return;
  }
  agree(is_near(given.frequencies, wanted.frequencies), path,
        "gives other rotary frequencies than the config, by rope_theta, partial_rotary_factor and "
        "rope_scaling or rope_parameters");
  agree(given.original_length == wanted.original_length &&
            is_near(given.long_frequencies, wanted.long_frequencies) &&
            is_near(given.dynamic_factor, wanted.dynamic_factor),
        path, "and the config differ in how the rotary frequencies depend on the length, by a ",
        "rope_type of longrope or dynamic");
  agree(given.layout == wanted.layout, path, "gives the other rotary layout");
  agree(is_near(given.factor, wanted.factor), path, "gives the rotary factor ", wanted.factor,
        ", but the config has ", given.factor);
}

Reach check_layer(const Catalog& catalog, const Selection& found, const LayerConfig& given,
                  const Recipe& recipe, const std::string& path) {
  const LayerConfig& wanted = recipe.config;
  const LayerShape shape = checked_shape(wanted);
  agree(checked_shape(given) == shape, path, "gives the layer ", shape, ", but the config has ",
        checked_shape(given));
  agree(given.shares_kv == wanted.shares_kv, path, "and the config differ in shares_kv");
  agree(!recipe.v_norm, path, "describes a layer with a norm of V");
  agree(recipe.qk_norm != QkNorm::unweighted, path, "describes a norm of Q and K without weights");
  agree(!recipe.rows_by_head || found.qkv_parts.size() > 1, path,
        "describes a fused weight whose rows alternate between Q, K and V by head");
  check_tensors(catalog, found, recipe, path);
  if (recipe.qk_norm != QkNorm::none) {
    agree(is_near(given.norm.eps, wanted.norm.eps), path, "gives the rms_norm_eps ",
          wanted.norm.eps, ", but the config has ", given.norm.eps);
    agree(given.norm.one_plus_weight == wanted.norm.one_plus_weight, path,
          "and the config differ in the norm's one_plus_weight");
  }
  check_rotary_is(given.rotary, wanted.rotary, path);
  const double usual = 1 / std::sqrt(static_cast<double>(shape.qk_dim));
  agree(is_near(given.scale.value_or(usual), wanted.scale.value_or(usual)), path,
        "gives the scale ", wanted.scale.value_or(usual), ", but the config has ",
        given.scale.value_or(usual));
  return check_mods(given, recipe, path);
}

std::optional<Reach> check_against_folder(const Catalog& catalog, const Selection& found,
                                          const LayerConfig& config) {
  const std::string& folder = catalog.at(found.output).folder;
  std::error_code unreadable;
  if (!folder.empty() && std::filesystem::exists(ModelConfig::path_in(folder), unreadable)) {
    // Quantized tensors are refused unless the caller has frozen them, with their scales.
    const std::string ignored[] = {"quantization_config"};
    const ModelConfig model(folder, ignored);
    if (const auto layer = model.layer_with(found.output)) {
      return check_layer(catalog, found, config, model.recipe(*layer), model.path());
    }
  }
  // The name gives this one away, wherever it lies.
  const std::string& fused = found.qkv_parts[0];
  require(!fused.starts_with("gpt_neox.") || !fused.ends_with(".query_key_value.weight"),
          io::quote(fused), " is GPT-NeoX's, whose rows alternate between Q, K and V by head");
  return std::nullopt;
}

}  // namespace

void check_tensors(const Catalog& catalog, const Selection& found, const Recipe& recipe,
                   const std::string& path) {
  const auto check = [&](const std::string& name, bool wanted, const char* what) {
    agree(!name.empty() || !wanted, path, "calls for ", what,
          ", but there is no such tensor beside ", io::quote(found.output));
    agree(name.empty() || wanted, path, "does not call for the tensor ", io::quote(name));
  };
  for (const BiasPart& part : found.qkv_biases) {
    check(part.bias, recipe.qkv_bias, "a bias for each of Q, K and V");
  }
  check(found.output_bias, recipe.output_bias, "a bias for the output");
  check(found.sinks, recipe.sinks, "sinks");
  const bool weighted = recipe.qk_norm == QkNorm::per_head || recipe.qk_norm == QkNorm::whole;
  check(found.q_norm, weighted, "a q_norm");
  check(found.k_norm, weighted && !recipe.config.shares_kv, "a k_norm");

  const LayerShape shape = checked_shape(recipe.config);
  const auto check_size = [&](const std::string& name, std::int64_t whole) {
    const std::int64_t size = recipe.qk_norm == QkNorm::whole ? whole : shape.qk_dim;
    agree(name.empty() || catalog.at(name).sizes[0] == size, path, "calls for ", size,
          " elements in ", io::quote(name));
  };
  check_size(found.q_norm, shape.q_width());
  check_size(found.k_norm, shape.k_width());
}

std::optional<Reach> check_agreement(const Catalog& catalog, const Selection& found,
                                     const LayerConfig& config) {
  try {
    return check_against_folder(catalog, found, config);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::out_of_memory) {
      throw;
    }
    const bool is_implemented = error.code() == ErrorCode::invalid_argument;
    fail(error.code(), error.what(), ". ",
         is_implemented ? "AttentionLayer::load(folder, layer) builds the model's layer. " : "",
         "ignore_config loads yours unchecked");
  }
}

}  // namespace flexattn::layer
