#pragma once

// Finds and checks a layer's tensors by their names and sizes, and reads none.

#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "layer/layer.h"

namespace flexattn::layer {

using Sizes = std::vector<std::int64_t>;

// What a checkpoint or a store has under one name.
struct Entry {
  Sizes sizes = {};
  std::optional<DType> dtype = {};
  std::string dtype_name = {};
  ConstantKind kind = ConstantKind::tensor;
  const SafetensorsFile* file = nullptr;
  std::string folder = {};  // Of the checkpoint that it came from, if any.
};
// Those under the prefix, by their whole names.
using Catalog = std::map<std::string, Entry, std::less<>>;

// A run of the fused projection's features. It has no bias if `bias` is empty.
struct BiasPart {
  std::string bias;
  std::int64_t features = 0;
};

// The whole names of a layer's tensors. Those that it lacks are empty.
struct Selection {
  std::vector<std::string> qkv_parts;
  std::vector<BiasPart> qkv_biases;
  std::string output;
  std::string output_bias;
  std::string q_norm;
  std::string k_norm;
  std::string sinks;
  std::set<std::string> used;  // These, and the originals of a frozen weight.
};

Catalog catalog_of(std::span<const SafetensorsFile> files, std::string_view prefix);
// It holds no tensor, which would keep freezing from freeing it.
Catalog catalog_of(const Constants& constants, std::string_view prefix);

Selection select_tensors(const Catalog& catalog, std::string_view prefix, const LayerConfig& config,
                         const LayerLoadOptions& options);

// The tensors that a layer made of `found` would leave out.
std::vector<std::string> unused_tensors(const Catalog& catalog, const Selection& found,
                                        const LayerConfig& config);

}  // namespace flexattn::layer
