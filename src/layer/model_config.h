#pragma once

// A checkpoint's config.json: its text model, and where that model's layers are.

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "io/json.h"
#include "layer/families.h"

namespace flexattn::layer {

class ModelConfig {
 public:
  static std::string path_in(const std::string& folder);

  // `ignored` outlives it.
  ModelConfig(const std::string& folder, std::span<const std::string> ignored);

  const std::string& path() const { return file_.path; }
  // The layer of the text model that a tensor of this name belongs to. None if the file names no
  // model type, and so is some other program's.
  std::optional<int> layer_with(std::string_view tensor) const;

  // These refuse a model type that is not implemented.
  int layers() const;
  Recipe recipe(int layer) const;
  // What the names of a layer's tensors start with, such as "model.layers.5.self_attn.".
  std::string prefix_in(const SafetensorsFile& checkpoint, int layer) const;

 private:
  ConfigFields text_fields() const;
  const Family& family() const;

  ConfigFile file_;
  io::Json root_;
  bool wraps_ = false;  // The text model's fields are in `text_config`.
  const Family* family_ = nullptr;
};

}  // namespace flexattn::layer
