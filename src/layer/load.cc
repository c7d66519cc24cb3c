// Reads a layer's tensors from a checkpoint or a store, and freezes them.

#include <algorithm>
#include <filesystem>
#include <string>
#include <vector>

#include "core/check.h"
#include "io/printable.h"
#include "layer/agreement.h"
#include "layer/model_config.h"
#include "layer/selection.h"

namespace flexattn {
namespace layer {
namespace {

// Everything but the two frozen weights.
template <class Read>
LayerWeights read_vectors(const Selection& found, const LayerConfig& config, const Read& read) {
  const auto optional = [&](const std::string& name) {
    return name.empty() ? Tensor() : read(name).to(DType::f32);
  };
  LayerWeights held{.output_bias = optional(found.output_bias),
                    .q_norm = optional(found.q_norm),
                    .k_norm = optional(found.k_norm),
                    .sinks = optional(found.sinks)};
  std::int64_t begin = 0;
  for (const auto& [bias, features] : found.qkv_biases) {
    if (!bias.empty()) {
      if (!held.qkv_bias.defined()) {
        held.qkv_bias = Tensor::zeros(DType::f32, {projected_width(checked_shape(config), config)});
      }
      held.qkv_bias.slice(0, begin, begin + features).copy_from(read(bias));
    }
    begin += features;
  }
  return held;
}

// Views of the rows of a fused weight or bias that goes head by head: all of Q's, K's, then V's.
std::vector<Tensor> ordered_rows(const Tensor& fused, const LayerShape& shape) {
  require(shape.kv_heads == shape.heads, "a weight whose rows alternate by head needs as many KV ",
          "heads as heads, but the layer has ", shape);
  std::vector<Tensor> parts;
  for (std::int64_t part = 0; part < 3; ++part) {
    for (std::int64_t head = 0; head < shape.heads; ++head) {
      const std::int64_t begin = (3 * head + part) * shape.qk_dim;
      parts.push_back(fused.slice(0, begin, begin + shape.qk_dim));
    }
  }
  return parts;
}

Tensor joined(const std::vector<Tensor>& vectors) {
  const Tensor all = Tensor::empty(DType::f32, {std::ssize(vectors), vectors[0].size(0)});
  for (std::int64_t i = 0; i < all.size(0); ++i) {
    all.select(0, i).copy_from(vectors[i]);
  }
  return all.view({all.numel()});
}

// It holds the originals of one frozen weight at a time.
LayerWeights read_weights(const Catalog& catalog, const Selection& found, const LayerConfig& config,
                          const FreezeOptions& options, bool rows_by_head) {
  const auto read = [&](const std::string& name) { return catalog.at(name).file->read(name); };
  LayerWeights held = read_vectors(found, config, read);
  std::vector<Tensor> parts(found.qkv_parts.size());
  std::ranges::transform(found.qkv_parts, parts.begin(), read);
  if (rows_by_head) {
    const LayerShape shape = checked_shape(config);
    parts = ordered_rows(parts[0], shape);
    if (held.qkv_bias.defined()) {
      held.qkv_bias = joined(ordered_rows(held.qkv_bias, shape));
    }
  }
  held.qkv = FrozenWeight::freeze(parts, options);
  parts.clear();
  held.output = FrozenWeight::freeze(read(found.output), options);
  return held;
}

// The checks of a load with the caller's config.
std::optional<Reach> check_choice(const Catalog& catalog, const Selection& found,
                                  const LayerConfig& config, const LayerLoadOptions& options) {
  const std::vector<std::string> unused = unused_tensors(catalog, found, config);
  require(options.ignore_unused || unused.empty(), "the layer would not use ",
          io::quote_some(unused), ": give its name in `names`, or set ignore_unused");
  return options.ignore_config ? std::nullopt : check_agreement(catalog, found, config);
}

// Whether checkpoints hold the tensor although their model does not read it.
bool is_left_over(std::string_view name, const Recipe& recipe) {
  const auto is_of = [&](std::string_view part) { return name.starts_with(concat(part, ".")); };
  // GPT-NeoX saved its causal mask.
  return (recipe.rows_by_head && (name == "bias" || name == "masked_bias")) ||
         (recipe.config.shares_kv && (is_of("k_proj") || is_of("v_proj") || is_of("k_norm")));
}

Tensor ones(std::int64_t size) { return std::vector<float>(size, 1); }

AttentionLayer load_described(const SafetensorsFile& checkpoint, const ModelConfig& model,
                              int layer, const FreezeOptions& freeze) {
  const Recipe recipe = model.recipe(layer);
  const LayerConfig& config = recipe.config;
  const std::string prefix = model.prefix_in(checkpoint, layer);
  Catalog catalog = catalog_of({&checkpoint, 1}, prefix);
  std::erase_if(catalog, [&](const auto& entry) {
    return is_left_over(std::string_view(entry.first).substr(prefix.size()), recipe);
  });
  const Selection found =
      select_tensors(catalog, prefix, config, {.names = recipe.names, .freeze = freeze});
  check_tensors(catalog, found, recipe, model.path());
  if (const auto unused = unused_tensors(catalog, found, config); !unused.empty()) {
    fail(ErrorCode::unsupported, io::printable(model.path()), " does not call for ",
         io::quote_some(unused));
  }

  LayerWeights held = read_weights(catalog, found, config, freeze, recipe.rows_by_head);
  if (recipe.qk_norm == QkNorm::unweighted) {
    held.q_norm = held.k_norm = ones(config.qk_dim);
  }
  if (recipe.v_norm) {
    held.v_norm = ones(config.qk_dim);
  }
  return make_layer(config, held, recipe.reach);
}

// `path` is a checkpoint's folder, or a file in it.
std::string folder_of(const std::string& path) {
  io::check_path(path);
  std::error_code missing;
  return std::filesystem::is_regular_file(path, missing)
             ? std::filesystem::path(path).parent_path().string()
             : path;
}

}  // namespace
}  // namespace layer

AttentionLayer AttentionLayer::load(const std::string& folder, int layer,
                                    const CheckpointOptions& options) {
  return guarded([&] {
    const layer::ModelConfig model(layer::folder_of(folder), options.ignore_fields);
    // What the configuration rules out is the better error, and may explain what else is missing.
    model.recipe(layer);
    return layer::load_described(SafetensorsFile::open(folder), model, layer, options.freeze);
  });
}

AttentionLayer AttentionLayer::load(const SafetensorsFile& checkpoint, int layer,
                                    const CheckpointOptions& options) {
  return guarded([&] {
    const layer::ModelConfig model(checkpoint.folder(), options.ignore_fields);
    return layer::load_described(checkpoint, model, layer, options.freeze);
  });
}

int AttentionLayer::count(const std::string& folder) {
  return guarded([&] { return layer::ModelConfig(layer::folder_of(folder), {}).layers(); });
}

AttentionLayer AttentionLayer::load(std::span<const SafetensorsFile> files, std::string_view prefix,
                                    const LayerConfig& config, const LayerLoadOptions& options) {
  return guarded([&] {
    const layer::Catalog catalog = layer::catalog_of(files, prefix);
    const layer::Selection found = layer::select_tensors(catalog, prefix, config, options);
    const auto reach = layer::check_choice(catalog, found, config, options);
    return layer::make_layer(
        config, layer::read_weights(catalog, found, config, options.freeze, false), reach);
  });
}

AttentionLayer AttentionLayer::load(const SafetensorsFile& file, std::string_view prefix,
                                    const LayerConfig& config, const LayerLoadOptions& options) {
  return load({&file, 1}, prefix, config, options);
}

AttentionLayer AttentionLayer::load(Constants& constants, std::string_view prefix,
                                    const LayerConfig& config, const LayerLoadOptions& options) {
  return guarded([&] {
    require(!options.names.qkv.empty(), "a store needs the name `qkv`, for the fused weight");
    const layer::Catalog catalog = layer::catalog_of(constants, prefix);
    const layer::Selection found = layer::select_tensors(catalog, prefix, config, options);
    const auto reach = layer::check_choice(catalog, found, config, options);
    LayerWeights held = layer::read_vectors(
        found, config, [&](const std::string& name) { return constants.tensor(name); });

    std::vector<FreezeRequest> requests = {{.name = found.qkv_parts[0]}, {.name = found.output}};
    if (found.qkv_parts.size() > 1) {
      requests[0] = {concat(prefix, options.names.qkv, ".weight"), found.qkv_parts};
    }
    constants.freeze(requests, options.freeze);
    held.qkv = constants.weight(requests[0].name);
    held.output = constants.weight(found.output);
    return layer::make_layer(config, held, reach);
  });
}

}  // namespace flexattn
