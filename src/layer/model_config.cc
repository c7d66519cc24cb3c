#include "layer/model_config.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <filesystem>

#include "io/header.h"

namespace flexattn::layer {
namespace {

using Kind = io::Json::Kind;

// A multimodal model that runs its text model as it is.
struct Wrapper {
  std::string_view model_type;
  std::string_view text_type;
  bool takes_any = false;  // `text_config` may name another type.
};

constexpr auto kWrappers = std::to_array<Wrapper>({
    {"gemma3", "gemma3_text"},
    {"gemma3n", "gemma3n_text"},
    {"gemma4", "gemma4_text"},
    {"llama4", "llama4_text"},
    {"llava", "llama", true},
    {"llava_next", "llama", true},
    {"mistral3", "mistral", true},
});

// What comes before "layers." depends on the model's head, and on the version that saved it.
constexpr auto kRoots = std::to_array<std::string_view>(
    {"model.", "", "gpt_neox.", "language_model.model.", "model.language_model.",
     "model.language_model.model.", "language_model."});

constexpr std::int64_t kMostLayers = 1 << 16;

std::string prefix_of(std::string_view root, int layer, const Family* family) {
  return concat(root, "layers.", layer, ".", family != nullptr ? family->module : "self_attn", ".");
}

// MXFP4, as gpt-oss has it, quantizes the experts alone.
void skip_expert_quantization(ConfigFields& fields) {
  if (fields.mentions("quantization_config")) {
    ConfigFields peek = fields;
    if (peek.object("quantization_config").text("quant_method") == "mxfp4") {
      fields.skip("quantization_config");
    }
  }
}

}  // namespace

std::string ModelConfig::path_in(const std::string& folder) {
  return std::filesystem::path(folder) / "config.json";
}

ModelConfig::ModelConfig(const std::string& folder, std::span<const std::string> ignored)
    : file_{path_in(folder), ignored}, root_(io::read_json(io::InputFile(file_.path))) {
  std::string type = ConfigFields(root_, file_).text("model_type").value_or("");
  const auto* wrapper = std::ranges::find(kWrappers, type, &Wrapper::model_type);
  wraps_ = wrapper != kWrappers.end();
  if (wraps_) {
    const auto named = wrapper->takes_any ? text_fields().text("model_type") : std::nullopt;
    type = named.value_or(std::string(wrapper->text_type));
  }
  family_ = find_family(type);
}

ConfigFields ModelConfig::text_fields() const {
  ConfigFields fields(root_, file_);
  if (wraps_ && fields.find("text_config", Kind::object) == nullptr) {
    fields.fail_value("text_config", "an object");
  }
  return wraps_ ? fields.object("text_config") : fields;
}

const Family& ModelConfig::family() const {
  if (family_ == nullptr) {
    text_fields().refuse("model_type",
                         concat("which is not implemented; the text models are ", family_names()));
  }
  return *family_;
}

int ModelConfig::layers() const {
  ConfigFields fields = text_fields();
  const std::int64_t count = fields.size("num_hidden_layers", family().layers);
  if (count > kMostLayers) {
    fields.fail_value("num_hidden_layers", concat("at most ", kMostLayers));
  }
  return static_cast<int>(count);
}

Recipe ModelConfig::recipe(int layer) const {
  require(layer >= 0 && layer < layers(), io::printable(path()), " has layers 0 to ", layers() - 1,
          ", and so no layer ", layer);
  ConfigFields fields = text_fields();
  Recipe result = recipe_of(family(), fields, layer, layers());
  const auto finish = [&](ConfigFields& each) {
    skip_expert_quantization(each);
    each.refuse_unread_of_attention(family().model_type);
  };
  finish(fields);
  if (wraps_) {
    ConfigFields outer(root_, file_);
    finish(outer);
  }
  return result;
}

std::string ModelConfig::prefix_in(const SafetensorsFile& checkpoint, int layer) const {
  const std::span<const StoredTensor> tensors = checkpoint.tensors();
  std::vector<std::string> found;
  for (const std::string_view root : kRoots) {
    std::string prefix = prefix_of(root, layer, &family());
    const auto first = std::ranges::lower_bound(tensors, prefix, {}, &StoredTensor::name);
    if (first != tensors.end() && first->name.starts_with(prefix)) {
      found.push_back(std::move(prefix));
    }
  }
  if (found.empty()) {
    io::fail_file(checkpoint.path(), "has no tensors of layer ", layer, ", whose names would hold ",
                  io::quote(prefix_of("", layer, family_)), "; it has ", io::some_names(tensors));
  }
  if (found.size() > 1) {
    io::fail_file(checkpoint.path(), "has layer ", layer,
                  " more than once: ", io::quote_some(found));
  }
  return found[0];
}

std::optional<int> ModelConfig::layer_with(std::string_view tensor) const {
  if (root_.find("model_type") == nullptr) {
    return std::nullopt;
  }
  for (const std::string_view root : kRoots) {
    const std::string start = concat(root, "layers.");
    int layer = -1;
    if (tensor.starts_with(start)) {
      std::from_chars(tensor.data() + start.size(), tensor.data() + tensor.size(), layer);
    }
    if (layer >= 0 && tensor.starts_with(prefix_of(root, layer, family_))) {
      return layer;
    }
  }
  return std::nullopt;
}

}  // namespace flexattn::layer
