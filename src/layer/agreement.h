#pragma once

// Holds a layer's tensors, and a config that the caller wrote, against the checkpoint's own.

#include <optional>
#include <string>

#include "layer/families.h"
#include "layer/selection.h"

namespace flexattn::layer {

// Throws unless the layer has the biases, norms and sinks that the config.json at `path` calls for.
void check_tensors(const Catalog& catalog, const Selection& found, const Recipe& recipe,
                   const std::string& path);

// If the tensors are a text layer's, and come from a folder with a model's config.json, throws
// unless they and `config` are known to make that layer, and returns its reach.
std::optional<Reach> check_agreement(const Catalog& catalog, const Selection& found,
                                     const LayerConfig& config);

}  // namespace flexattn::layer
