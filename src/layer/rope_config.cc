#include "layer/rope_config.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

#include "plan/checks.h"

namespace flexattn::layer {
namespace {

using Kind = io::Json::Kind;

constexpr double kTurn = 2 * std::numbers::pi;

// Python's `value or fallback`.
double unless_zero(std::optional<double> value, double fallback) {
  return value.value_or(0) != 0 ? *value : fallback;
}

// One function for each `rope_type`, which rescales the plain frequencies.
class RotaryReader {
 public:
  RotaryReader(ConfigFields& parameters, const RopeContext& context)
      : parameters_(parameters), context_(context) {}

  Rotary read() {
    const std::string old_type = parameters_.text("type").value_or("default");
    std::string type = parameters_.text("rope_type").value_or(old_type);
    if (context_.yarn_is_longrope && (type == "su" || type == "yarn")) {
      type = "longrope";
    }
    read_plain(type);
    if (type == "linear") {
      divide_by(parameters_.positive("factor"));
    } else if (type == "proportional") {
      divide_by(parameters_.positive("factor", 1));
    } else if (type == "dynamic") {
      rotary_.dynamic_factor = parameters_.positive("factor");
      rotary_.original_length = context_.max_positions;
    } else if (type == "llama3") {
      llama3();
    } else if (type == "yarn") {
      yarn();
    } else if (type == "longrope") {
      longrope();
    } else if (type != "default") {
      parameters_.refuse(parameters_.mentions("rope_type") ? "rope_type" : "type",
                         "which is not one of default, linear, dynamic, yarn, longrope, llama3 and "
                         "proportional");
    } else if (parameters_.number("factor").value_or(1) != 1) {
      parameters_.refuse("factor", "but the rope_type is 'default', which has none");
    }
    parameters_.skip("finetuned");
    parameters_.skip("max_position_embeddings");
    parameters_.refuse_unread(context_.model_type);
    rotary_.frequencies = std::move(frequencies_);
    return rotary_;
  }

 private:
  void read_plain(const std::string& type) {
    plan::check_limit("head_dim", context_.head_dim, plan::kMaxHeadSize);
    theta_ = parameters_.positive("rope_theta", context_.theta);
    original_length_ = context_.original_length.value_or(
        parameters_.count("original_max_position_embeddings").value_or(context_.max_positions));
    const double partial =
        parameters_.number("partial_rotary_factor", context_.partial).value_or(1);
    if (partial < 0 || partial > 1) {
      parameters_.fail_value("partial_rotary_factor", "from 0 to 1");
    }
    const auto turned = static_cast<std::int64_t>(static_cast<double>(context_.head_dim) * partial);
    // A proportional embedding spaces its frequencies over the whole head, and zeroes the last.
    const bool proportional = type == "proportional";
    if (!proportional && partial != 1 && !context_.allows_partial) {
      parameters_.refuse(
          "partial_rotary_factor",
          concat("and comes to ", partial, ", but ", context_.model_type, " turns whole heads"));
    }
    if (turned % 2 != 0 && (type == "dynamic" || type == "yarn")) {
      parameters_.refuse("partial_rotary_factor",
                         concat("which leaves ", type, " an odd number of elements, ", turned));
    }
    dim_ = static_cast<double>(proportional ? context_.head_dim : turned);
    frequencies_.resize(proportional ? context_.head_dim / 2 : (turned + 1) / 2);
    for (std::int64_t i = 0; i < (proportional ? turned / 2 : std::ssize(frequencies_)); ++i) {
      frequencies_[i] = std::pow(theta_, static_cast<double>(-2 * i) / dim_);
    }
  }

  void divide_by(double factor) {
    for (double& frequency : frequencies_) {
      frequency /= factor;
    }
  }

  // By how much the context was lengthened.
  double extension() {
    return parameters_.number("factor") ? parameters_.positive("factor")
                                        : static_cast<double>(context_.max_positions) /
                                              static_cast<double>(original_length_);
  }

  void llama3() {
    const double factor = parameters_.positive("factor");
    const double low = parameters_.positive("low_freq_factor");
    const double high = parameters_.positive("high_freq_factor");
    for (double& frequency : frequencies_) {
      const double turns = static_cast<double>(original_length_) * frequency / kTurn;
      const double kept = turns < low ? 0 : turns >= high ? 1 : (turns - low) / (high - low);
      frequency *= kept + (1 - kept) / factor;
    }
  }

  void yarn() {
    const double factor = extension();
    const auto magnitude = [&](double weight) {
      return factor <= 1 ? 1 : 1 + 0.1 * weight * std::log(factor);
    };
    const double own = parameters_.number("mscale").value_or(0);
    const double all = parameters_.number("mscale_all_dim").value_or(0);
    rotary_.factor =
        parameters_.number("attention_factor")
            .value_or(own != 0 && all != 0 ? magnitude(own) / magnitude(all) : magnitude(1));

    // The pair that turns so many times within the original length.
    const auto pair_with = [&](double turns) {
      return dim_ * std::log(static_cast<double>(original_length_) / (turns * kTurn)) /
             (2 * std::log(theta_));
    };
    double low = pair_with(unless_zero(parameters_.number("beta_fast"), 32));
    double high = pair_with(unless_zero(parameters_.number("beta_slow"), 1));
    if (parameters_.flag("truncate", true)) {
      low = std::floor(low);
      high = std::ceil(high);
    }
    low = std::max(low, 0.0);
    high = std::min(high, dim_ - 1);
    const double width = low == high ? 0.001 : high - low;
    for (double pair = 0; double& frequency : frequencies_) {
      const double scaled = std::clamp((pair++ - low) / width, 0.0, 1.0);
      frequency *= 1 - scaled + scaled / factor;
    }
  }

  void longrope() {
    const double factor = extension();
    const double growth = std::log(factor) / std::log(static_cast<double>(original_length_));
    rotary_.factor =
        parameters_.number("attention_factor").value_or(factor <= 1 ? 1 : std::sqrt(1 + growth));
    rotary_.original_length = original_length_;
    rotary_.long_frequencies = divided_by_list("long_factor");
    frequencies_ = divided_by_list("short_factor");
  }

  std::vector<double> divided_by_list(std::string_view name) {
    const std::span<const io::Json> factors = parameters_.list(name, Kind::number, 0);
    if (factors.size() != frequencies_.size()) {
      parameters_.fail_value(name, concat("a list of ", frequencies_.size(), " numbers"));
    }
    std::vector<double> result = frequencies_;
    for (std::size_t i = 0; i < result.size(); ++i) {
      result[i] /= factors[i].number;
    }
    return result;
  }

  ConfigFields& parameters_;
  const RopeContext& context_;
  double theta_ = 0;
  double dim_ = 0;
  std::int64_t original_length_ = 0;
  std::vector<double> frequencies_;
  Rotary rotary_;
};

}  // namespace

ConfigFields shared_rope_parameters(ConfigFields& model, const io::Json* missing) {
  ConfigFields scaling = model.object("rope_scaling");
  ConfigFields parameters = model.object("rope_parameters");
  if (scaling.members().empty()) {
    const bool given = model.find("rope_parameters", Kind::object) != nullptr;
    return given || missing == nullptr ? parameters : model.beside(*missing, "rope_parameters");
  }
  // The transformers library would drop `rope_parameters`, and the model's theta with them.
  const std::optional<double> theta = parameters.number("rope_theta");
  if (theta && theta != scaling.number("rope_theta", model.number("rope_theta"))) {
    model.refuse("rope_scaling", "beside 'rope_parameters' with another rope_theta: merge the two");
  }
  return scaling;
}

ConfigFields typed_rope_parameters(ConfigFields& model, const std::string& layer_type,
                                   io::Json& merged) {
  ConfigFields all = model.object("rope_parameters");
  const io::Json* own = all.find(layer_type, Kind::object);
  all.skip("full_attention");
  all.skip("sliding_attention");
  all.refuse_unread("a model with a rotary embedding for each type of layer");
  merged = {.kind = Kind::object};
  merged.items =
      own != nullptr
          ? own->items
          : std::vector<io::Json>{{.kind = Kind::text, .text = "default", .key = "rope_type"}};
  const std::span<const io::Json> scaling = model.object("rope_scaling").members();
  const bool scaled = layer_type == "full_attention" && !scaling.empty();
  if (scaled) {
    merged.items.insert(merged.items.end(), scaling.begin(), scaling.end());
  }
  ConfigFields parameters =
      scaled ? model.beside(merged, "rope_scaling") : all.beside(merged, layer_type);
  if (!parameters.flag("truncate", true)) {
    parameters.refuse("truncate", "which is not implemented for one type of layer");
  }
  return parameters;
}

Rotary read_rotary(ConfigFields& parameters, const RopeContext& context) {
  return RotaryReader(parameters, context).read();
}

}  // namespace flexattn::layer
