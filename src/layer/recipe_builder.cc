#include "layer/recipe_builder.h"

#include "flexattn/masks.h"

namespace flexattn::layer {
namespace {

using Kind = io::Json::Kind;

std::optional<std::int64_t> unless_zero(std::int64_t value) {
  return value != 0 ? std::optional(value) : std::nullopt;
}

}  // namespace

RecipeBuilder::RecipeBuilder(const Family& of, ConfigFields& model, int index, int count)
    : family(of), fields(model), layer(index), layers(count) {
  LayerConfig& config = recipe.config;
  config.heads = fields.size("num_attention_heads", family.heads);
  config.kv_heads =
      fields.count("num_key_value_heads", unless_zero(family.kv_heads)).value_or(config.heads);
  config.qk_dim = fields.count("head_dim", unless_zero(family.head_dim))
                      .value_or(fields.size("hidden_size", family.hidden_size) / config.heads);
  config.mask_mod = masks::causal();
  if (fields.mentions("is_causal") && !fields.flag("is_causal", true)) {
    fields.refuse("is_causal", "but only causal models are implemented");
  }
}

void RecipeBuilder::biases(bool missing) {
  recipe.qkv_bias = recipe.output_bias = fields.flag("attention_bias", missing);
}

void RecipeBuilder::norms(QkNorm kind, double missing_eps) {
  recipe.qk_norm = kind;
  recipe.config.norm.eps = fields.positive("rms_norm_eps", missing_eps);
}

bool RecipeBuilder::is_local(int index, const LayerPattern& pattern, const char* local) {
  read_types_ = true;
  // First, so that the fields of the pattern are read in any case.
  const bool by_pattern = pattern(index);
  const std::span<const io::Json> types = fields.list("layer_types", Kind::text, layers);
  if (types.empty()) {
    return by_pattern;
  }
  const std::string& type = types[index].text;
  if (type != local && type != "full_attention" && type != "attention") {
    fields.refuse("layer_types", concat("and gives layer ", index, " the type ", io::quote(type),
                                        ", which is not implemented for ", family.model_type));
  }
  return type == local;
}

bool RecipeBuilder::slide(bool slides, std::optional<std::int64_t> size) {
  if (slides) {
    if (size.value_or(0) == 0) {
      fields.fail_value("sliding_window", concat("positive and in use, since layer ", layer,
                                                 " is of the type sliding_attention"));
    }
    recipe.reach.window = size;
    recipe.config.mask_mod = masks::sliding_window(size.value_or(0));
  }
  return slides;
}

void RecipeBuilder::slide_everywhere(std::optional<std::int64_t> missing) {
  const std::optional<std::int64_t> size = fields.count("sliding_window", missing);
  slide(size.has_value(), size);
}

RopeContext RecipeBuilder::rope_context(const char* theta_field) {
  return {.model_type = family.model_type,
          .head_dim = recipe.config.qk_dim,
          .max_positions = fields.size("max_position_embeddings", family.max_positions),
          .theta = fields.number(theta_field, family.rope_theta),
          .partial = fields.number("partial_rotary_factor").value_or(1),
          .original_length = fields.count("original_max_position_embeddings")};
}

RopeContext RecipeBuilder::partial_rope_context(double missing) {
  RopeContext context = rope_context();
  context.partial = fields.number("partial_rotary_factor", missing).value_or(1);
  context.allows_partial = true;
  return context;
}

void RecipeBuilder::rotate(const RopeContext& context, const io::Json* missing) {
  ConfigFields parameters = shared_rope_parameters(fields, missing);
  recipe.config.rotary = read_rotary(parameters, context);
}

void RecipeBuilder::rotate_by_type(bool slides, const RopeContext& context) {
  io::Json merged;
  ConfigFields parameters =
      typed_rope_parameters(fields, slides ? "sliding_attention" : "full_attention", merged);
  RopeContext own = context;
  own.original_length.reset();
  recipe.config.rotary = read_rotary(parameters, own);
}

bool RecipeBuilder::has_rope(int index) {
  const std::int64_t interval = fields.size("no_rope_layer_interval", 4);
  const std::span<const io::Json> marks = fields.list("no_rope_layers", Kind::number, layers);
  return marks.empty() ? (index + 1) % interval != 0 : marks[index].number != 0;
}

void RecipeBuilder::sharpen(double factor, std::int64_t period, std::int64_t offset) {
  recipe.config.score_mod = [&](auto score, auto /*b*/, auto /*h*/, auto q, auto /*kv*/) {
    return score * (1 + factor * log(to_float(1 + floor_div(q + offset, period))));
  };
}

Recipe RecipeBuilder::finish() {
  const bool slides = recipe.reach.window.has_value();
  if (!read_types_ && is_local(layer, [&](int) { return slides; }) != slides) {
    fields.refuse("layer_types", concat("but the layers of ", family.model_type, " are all alike"));
  }
  return recipe;
}

}  // namespace flexattn::layer
