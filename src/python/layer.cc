// The attention layer and its steps.

#include "flexattn/layer.h"

#include <functional>

#include "python/bindings.h"

namespace flexattn::python {
namespace {

using SharedPlan = Shared<LayerPlan>;

constexpr std::array<std::pair<const char*, Tensor LayerWeights::*>, 6> kLayerTensors = {{
    {"qkv_bias", &LayerWeights::qkv_bias},
    {"output_bias", &LayerWeights::output_bias},
    {"q_norm", &LayerWeights::q_norm},
    {"k_norm", &LayerWeights::k_norm},
    {"sinks", &LayerWeights::sinks},
    {"v_norm", &LayerWeights::v_norm},
}};

RmsNorm to_norm(const nb::dict& fields) {
  RmsNorm norm;
  Fields(fields).read("eps", norm.eps).read("one_plus_weight", norm.one_plus_weight).finish();
  return norm;
}

Rotary to_rotary(const nb::dict& fields) {
  Rotary rotary;
  bool interleaved = false;
  Fields(fields)
      .read("frequencies", rotary.frequencies)
      .read("interleaved", interleaved)
      .read("factor", rotary.factor)
      .read("original_length", rotary.original_length)
      .read("long_frequencies", rotary.long_frequencies)
      .read("dynamic_factor", rotary.dynamic_factor)
      .finish();
  rotary.layout = interleaved ? RotaryLayout::interleaved : RotaryLayout::half_split;
  return rotary;
}

LayerConfig to_config(const nb::dict& fields) {
  LayerConfig config;
  nb::dict norm;
  nb::dict rotary;
  Fields(fields)
      .read("heads", config.heads)
      .read("kv_heads", config.kv_heads)
      .read("qk_dim", config.qk_dim)
      .read("v_dim", config.v_dim)
      .read("norm", norm)
      .read("rotary", rotary)
      .read("score_mod", config.score_mod)
      .read("mask_mod", config.mask_mod)
      .read("block_mask", config.block_mask)
      .read("scale", config.scale)
      .read("shares_kv", config.shares_kv)
      .finish();
  config.norm = to_norm(norm);
  config.rotary = to_rotary(rotary);
  return config;
}

template <class Handle>
std::optional<Handle> if_defined(const Handle& handle) {
  return handle.defined() ? std::optional(handle) : std::nullopt;
}

// The reverse of `to_config`, for a layer that config.json describes.
nb::dict config_fields(const AttentionLayer& layer) {
  const LayerConfig& config = layer.config();
  const Rotary& rotary = config.rotary;
  nb::dict fields;
  fields["heads"] = config.heads;
  fields["kv_heads"] = config.kv_heads;
  fields["qk_dim"] = config.qk_dim;
  fields["v_dim"] = config.v_dim;
  fields["norm"] = nb::make_tuple(config.norm.eps, config.norm.one_plus_weight);
  fields["rotary"] = nb::make_tuple(
      if_defined(rotary.frequencies), rotary.layout == RotaryLayout::interleaved, rotary.factor,
      rotary.original_length, if_defined(rotary.long_frequencies), rotary.dynamic_factor);
  fields["score_mod"] = if_defined(config.score_mod);
  fields["mask_mod"] = config.mask_mod;
  fields["scale"] = config.scale;
  fields["shares_kv"] = config.shares_kv;
  return fields;
}

LayerLoadOptions to_load_options(const nb::dict& names, const nb::dict& freeze, bool ignore_unused,
                                 bool ignore_config) {
  LayerLoadOptions options = {.freeze = to_freeze_options(freeze),
                              .ignore_unused = ignore_unused,
                              .ignore_config = ignore_config};
  Fields(names)
      .read("q", options.names.q)
      .read("k", options.names.k)
      .read("v", options.names.v)
      .read("qkv", options.names.qkv)
      .read("output", options.names.output)
      .read("q_norm", options.names.q_norm)
      .read("k_norm", options.names.k_norm)
      .read("sinks", options.names.sinks)
      .finish();
  return options;
}

// A step as Python gives it: a cache and a layer's index, or a batch with optional pages.
struct StepSource {
  explicit StepSource(const nb::dict& fields) {
    nb::dict batch;
    nb::dict pages;
    Fields(fields)
        .read("cache", cache)
        .read("index", index)
        .read("batch", batch)
        .read("pages", pages)
        .read("slots", given.slots)
        .read("rotary_positions", given.rotary_positions)
        .read("rotary_lengths", given.rotary_lengths)
        .finish();
    given.batch = to_ragged_batch(batch);
    given.pages = to_key_values(pages);
  }

  // Calls `function(step)` without the GIL, and with the cache to itself.
  template <class Function>
  void use(const Function& function) const {
    if (cache == nullptr) {
      const WithoutGil released;
      function(given);
      return;
    }
    cache->write([&](Cache& held) {
      LayerStep step = LayerStep::of(held.cache, index);
      step.batch.parents = given.batch.parents;
      step.batch.positions = given.batch.positions;
      step.batch.share_prefixes = given.batch.share_prefixes;
      step.rotary_positions = given.rotary_positions;
      step.rotary_lengths = given.rotary_lengths;
      function(step);
    });
  }

  Shared<Cache>* cache = nullptr;
  int index = 0;
  LayerStep given;
};

void normalize(nb::handle x, nb::handle weight, nb::handle out, const nb::dict& norm,
               const nb::dict& fields) {
  const Tensor input = to_tensor(x, "x");
  const Tensor scales = to_tensor(weight, "weight");
  const Tensor output = to_tensor(out, "out");
  const RmsNorm options = to_norm(norm);
  const Execution execution = to_execution(fields);
  const WithoutGil released;
  rms_norm(input, scales, output, options, execution);
}

void turn(nb::handle x, nb::handle positions, nb::handle out, const nb::dict& embedding,
          const nb::dict& fields) {
  const Tensor input = to_tensor(x, "x");
  const Tensor places = to_tensor(positions, "positions");
  const Tensor output = to_tensor(out, "out");
  const Rotary options = to_rotary(embedding);
  const Execution execution = to_execution(fields);
  const WithoutGil released;
  rotary(input, places, output, options, execution);
}

AttentionLayer make_layer(const nb::dict& config, const FrozenWeight& qkv,
                          const FrozenWeight& output, const nb::dict& tensors) {
  LayerWeights weights = {.qkv = qkv, .output = output};
  Fields reader(tensors);
  for (const auto& [name, member] : kLayerTensors) {
    reader.read(name, weights.*member);
  }
  reader.finish();
  return {to_config(config), weights};
}

AttentionLayer load_layer(nb::handle source, std::string_view prefix, const nb::dict& fields,
                          const nb::dict& names, const nb::dict& freeze, bool ignore_unused,
                          bool ignore_config) {
  const LayerConfig config = to_config(fields);
  const LayerLoadOptions options = to_load_options(names, freeze, ignore_unused, ignore_config);
  if (nb::isinstance<Shared<Constants>>(source)) {
    return nb::cast<Shared<Constants>&>(source).write(
        [&](Constants& store) { return AttentionLayer::load(store, prefix, config, options); });
  }
  const auto files = nb::cast<std::vector<SafetensorsFile>>(source);
  const WithoutGil released;
  return AttentionLayer::load(files, prefix, config, options);
}

AttentionLayer load_checkpoint(nb::handle source, int layer, const nb::dict& freeze,
                               const std::vector<std::string>& ignore_fields) {
  const CheckpointOptions options{to_freeze_options(freeze), ignore_fields};
  const auto load = [&](const auto& checkpoint) {
    const WithoutGil released;
    return AttentionLayer::load(checkpoint, layer, options);
  };
  return nb::isinstance<nb::bytes>(source) ? load(path_of(nb::borrow<nb::bytes>(source)))
                                           : load(nb::cast<SafetensorsFile>(source));
}

void forward(const AttentionLayer& self, nb::handle x, const nb::dict& step, nb::handle out,
             const nb::dict& fields) {
  const Tensor input = to_tensor(x, "x");
  const Tensor output = to_tensor(out, "out");
  LayerOptions options;
  Fields(fields).read("residual", options.residual).read(options.execution).finish();
  StepSource(step).use(
      [&](const LayerStep& found) { self.forward(input, found, output, options); });
}

// A cache's lock is taken before a plan's.
void replan(SharedPlan& self, const AttentionLayer& layer, nb::handle x, const nb::dict& step,
            const nb::dict& fields) {
  const Tensor input = to_tensor(x, "x");
  const Execution execution = to_execution(fields);
  StepSource(step).use([&](const LayerStep& found) {
    self.write_released([&](LayerPlan& plan) { plan.replan(layer, input, found, execution); });
  });
}

void run(const SharedPlan& self, const AttentionLayer& layer, nb::handle x, const nb::dict& step,
         nb::handle out, const nb::dict& fields) {
  const Tensor input = to_tensor(x, "x");
  const Tensor output = to_tensor(out, "out");
  LayerRunOptions options;
  Fields(fields).read("residual", options.residual).finish();
  const StepSource source(step);
  if (source.cache == nullptr) {
    self.read([&](const LayerPlan& plan) {
      plan.run(layer, input, source.given.pages, output, options);
    });
    return;
  }
  source.cache->write([&](Cache& held) {
    self.read_released([&](const LayerPlan& plan) {
      plan.run(layer, input, held.cache, source.index, output, options);
    });
  });
}

}  // namespace

void bind_layer(nb::module_& module) {
  const nb::arg any;
  module.def("rms_norm", normalize, any, nb::arg().none(), any, any, any)
      .def("rotary", turn)
      .def("rotary_frequencies", rotary_frequencies);
  nb::class_<AttentionLayer>(module, "AttentionLayer")
      .def_static("make", make_layer)
      .def_static("load", load_layer)
      .def_static("load_checkpoint", load_checkpoint)
      .def_static("count",
                  [](const nb::bytes& path) { return AttentionLayer::count(path_of(path)); })
      .def("with_config",
           [](const AttentionLayer& self, const nb::dict& config) {
             return AttentionLayer(to_config(config), self.weights());
           })
      .def("config", config_fields)
      .def("window", &AttentionLayer::window)
      .def("kv_source", &AttentionLayer::kv_source)
      .def("projections",
           [](const AttentionLayer& self) {
             return std::pair(self.weights().qkv, self.weights().output);
           })
      .def("forward", forward);
  nb::class_<SharedPlan>(module, "LayerPlan")
      .def(nb::init<>())
      .def("replan", replan)
      .def("run", run)
      .def("explain",
           [](const SharedPlan& self) { return self.read(std::mem_fn(&LayerPlan::explain)); });
}

}  // namespace flexattn::python
