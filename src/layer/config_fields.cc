#include "layer/config_fields.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <utility>

namespace flexattn::layer {
namespace {

using io::Json;
using Kind = Json::Kind;
using Words = std::initializer_list<std::string_view>;

const Json kNoFields{};

// Whether the name has one of `words` between underscores. One that ends in * is a word's start.
bool has_word(std::string_view name, Words words) {
  const std::string padded = concat("_", name, "_");
  return std::ranges::any_of(words, [&](std::string_view word) {
    const bool is_start = word.ends_with('*');
    word.remove_suffix(is_start ? 1 : 0);
    return padded.find(concat("_", word, is_start ? "" : "_")) != std::string::npos;
  });
}

// Configurations carry many fields of their own, for training and for the rest of the model, so the
// name has to decide.
bool speaks_of_attention(std::string_view name) {
  return has_word(name, {"alibi*",
                         "attention*",
                         "attn*",
                         "bidirectional",
                         "causal*",
                         "chunk*",
                         "head*",
                         "key*",
                         "kv*",
                         "layer_types",
                         "logn",
                         "mask*",
                         "mla",
                         "mrope*",
                         "nope",
                         "ntk",
                         "pos",
                         "position*",
                         "q",
                         "qk*",
                         "quant*",
                         "query",
                         "rope*",
                         "rotary*",
                         "sink*",
                         "sliding",
                         "softcap*",
                         "softmax",
                         "swa",
                         "value*",
                         "window*",
                         "yarn",
                         "per_layer_config"}) &&
         !has_word(name, {"dropout", "feed_forward", "final_logit", "implementation", "in_fp32",
                          "kv_cache_dtype", "lm_head", "max_position_embeddings",
                          "max_window_layers", "output_attentions", "pdrop", "token"});
}

// Whether it asks for nothing. False does, unless the feature is one that every layer has.
bool is_off(const Json& field) {
  if (field.kind == Kind::boolean || field.kind == Kind::number) {
    return field.number == 0 && !has_word(field.key, {"causal", "scale_attn_weights", "use_rope",
                                                      "use_rotary", "apply_rope"});
  }
  return field.items.empty() && field.text.empty();
}

std::string_view name_of(Kind kind) {
  switch (kind) {
    case Kind::number:
      return "a number";
    case Kind::text:
      return "a string";
    case Kind::list:
      return "a list";
    default:
      return "an object";
  }
}

}  // namespace

ConfigFields::ConfigFields(const Json& object, const ConfigFile& file, std::string scope)
    : object_(&object), file_(&file), scope_(std::move(scope)) {}

const Json* ConfigFields::find(std::string_view name, Kind kind) {
  skip(name);
  const Json* field = object_->find(name);
  if (field == nullptr || field->kind == Kind::null) {
    return nullptr;
  }
  if (field->kind != kind) {
    fail_value(name, name_of(kind));
  }
  return field;
}

std::optional<double> ConfigFields::number(std::string_view name, std::optional<double> missing) {
  if (const Json* field = find(name, Kind::number)) {
    return field->number;
  }
  return mentions(name) ? std::nullopt : missing;
}

std::optional<std::int64_t> ConfigFields::count(std::string_view name,
                                                std::optional<std::int64_t> missing,
                                                std::int64_t least) {
  constexpr std::int64_t kMost = (std::int64_t{1} << 31) - 1;
  const std::optional<double> value = number(name);
  if (!value) {
    return mentions(name) ? std::nullopt : missing;
  }
  if (*value < static_cast<double>(least) || *value > kMost || *value != std::floor(*value)) {
    fail_value(name, concat("an integer from ", least, " to ", kMost));
  }
  return static_cast<std::int64_t>(*value);
}

std::optional<std::string> ConfigFields::text(std::string_view name) {
  const Json* field = find(name, Kind::text);
  return field != nullptr ? std::optional(field->text) : std::nullopt;
}

double ConfigFields::positive(std::string_view name, std::optional<double> missing) {
  const double value = number(name, missing).value_or(0);
  if (value <= 0) {
    fail_value(name, "a positive number");
  }
  return value;
}

std::int64_t ConfigFields::size(std::string_view name, std::optional<std::int64_t> missing) {
  const std::optional<std::int64_t> value = count(name, missing);
  if (!value) {
    fail_value(name, "a positive integer");
  }
  return *value;
}

bool ConfigFields::flag(std::string_view name, bool missing) {
  skip(name);
  const Json* field = object_->find(name);
  if (field != nullptr && field->kind > Kind::number) {
    fail_value(name, "true or false");
  }
  return field != nullptr ? field->number != 0 : missing;
}

std::span<const Json> ConfigFields::list(std::string_view name, Kind kind, std::int64_t size) {
  const Json* field = find(name, Kind::list);
  if (field == nullptr || field->items.empty()) {
    return {};
  }
  const auto fits = [&](const Json& item) {
    return item.kind == kind || (item.kind == Kind::boolean && kind == Kind::number);
  };
  if (std::ssize(field->items) < size || !std::ranges::all_of(field->items, fits)) {
    fail_value(name, concat("a list of ", size, " items, each ", name_of(kind)));
  }
  return field->items;
}

ConfigFields ConfigFields::object(std::string_view name) {
  const Json* field = find(name, Kind::object);
  return beside(field != nullptr ? *field : kNoFields, name);
}

ConfigFields ConfigFields::beside(const Json& object, std::string_view name) const {
  return {object, *file_, concat(scope_, name, ".")};
}

std::string ConfigFields::describe(std::string_view name) const {
  const Json* field = object_->find(name);
  return concat(io::printable(file_->path), ": ", io::quote(concat(scope_, name)), " is ",
                field != nullptr ? to_string(*field) : "left out");
}

void ConfigFields::refuse(std::string_view name, std::string_view why) const {
  fail(ErrorCode::unsupported, describe(name), ", ", why);
}

void ConfigFields::fail_value(std::string_view name, std::string_view wanted) const {
  fail(ErrorCode::bad_file, describe(name), ", but must be ", wanted);
}

void ConfigFields::refuse_if_unread(const Json& field, std::string_view model_type) const {
  if (!read_.contains(field.key) && !is_off(field) &&
      std::ranges::count(file_->ignored, field.key) == 0) {
    refuse(field.key, concat("which is not implemented for ", model_type,
                             ": if it leaves attention as it is, name it in ignore_fields"));
  }
}

void ConfigFields::refuse_unread(std::string_view model_type) const {
  for (const Json& field : members()) {
    refuse_if_unread(field, model_type);
  }
}

void ConfigFields::refuse_unread_of_attention(std::string_view model_type) const {
  for (const Json& field : members()) {
    if (speaks_of_attention(field.key)) {
      refuse_if_unread(field, model_type);
    }
  }
}

}  // namespace flexattn::layer
