#include "layer/selection.h"

#include <algorithm>

#include "core/check.h"
#include "core/scalar.h"
#include "io/printable.h"

namespace flexattn::layer {
namespace {

// In a wanted size: any will do.
constexpr std::int64_t kAny = -1;

std::string show(const Sizes& sizes) {
  std::string text;
  for (const std::int64_t size : sizes) {
    text += concat(text.empty() ? "" : ", ", size == kAny ? "any" : std::to_string(size));
  }
  return concat("[", text, "]");
}

class Selector {
 public:
  Selector(const Catalog& catalog, std::string_view prefix, const LayerConfig& config,
           const LayerLoadOptions& options)
      : catalog_(catalog),
        prefix_(prefix),
        shape_(checked_shape(config)),
        shares_kv_(config.shares_kv),
        options_(options) {}

  Selection select() {
    require(!options_.freeze.scales.defined(),
            "freeze.scales would apply to both projections: freeze i8 weights in a Constants, and "
            "load the layer from that");
    require(!catalog_.empty(), "no tensor's name starts with ", io::quote(prefix_));
    const LayerNames& names = options_.names;
    const LayerNames usual;
    Selection found;
    if (shares_kv_) {
      found.qkv_parts = {matrix(names.q, {shape_.q_width(), kAny})};
      found.qkv_biases = {{bias(names.q, shape_.q_width()), shape_.q_width()}};
    } else {
      select_qkv(found);
    }
    found.output = matrix(names.output, {kAny, shape_.attended_width()});
    found.output_bias = bias(names.output, catalog_.at(found.output).sizes[0]);
    found.q_norm = vector(names.q_norm, names.q_norm != usual.q_norm || has(names.k_norm),
                          {{shape_.qk_dim}, {shape_.q_width()}});
    if (!shares_kv_) {
      found.k_norm = vector(names.k_norm, names.k_norm != usual.k_norm || has(names.q_norm),
                            {{shape_.qk_dim}, {shape_.k_width()}});
    }
    found.sinks = vector(names.sinks, names.sinks != usual.sinks, {{shape_.heads}});
    found.used = std::move(used_);
    return found;
  }

 private:
  const Entry* find(const std::string& name, std::string_view ending = {}) const {
    const auto entry = catalog_.find(concat(prefix_, name, ending));
    return name.empty() || entry == catalog_.end() ? nullptr : &entry->second;
  }
  bool has(const std::string& name, std::string_view ending = {}) const {
    return find(name, ending) != nullptr;
  }
  bool has_weight(const std::string& name, ConstantKind kind) const {
    const Entry* entry = find(name, ".weight");
    return entry != nullptr && entry->kind == kind;
  }

  std::string take(const std::string& name, const std::vector<Sizes>& choices,
                   bool any_dtype = false) {
    std::string whole = concat(prefix_, name);
    const Entry* entry = find(name);
    require(entry != nullptr, "there is no tensor ", io::quote(whole));
    require(entry->kind != ConstantKind::pruned, "the tensor ", io::quote(whole),
            " was frozen into a weight of another name, and pruned");
    require(entry->kind != ConstantKind::unreadable, io::quote(whole), " must be f32, bf16 or f16");
    std::string wanted;
    bool fits = false;
    for (const Sizes& sizes : choices) {
      wanted += concat(wanted.empty() ? "" : " or ", show(sizes));
      fits = fits || std::ranges::equal(sizes, entry->sizes, [](auto want, auto size) {
               return want == kAny || want == size;
             });
    }
    require(fits, "for ", shape_, ", ", io::quote(whole), " must have sizes ", wanted, ", but has ",
            show(entry->sizes));
    // Fewer bits would need scales, which checkpoints store in no one way.
    require(any_dtype || entry->kind == ConstantKind::frozen ||
                (entry->dtype && is_compute_dtype(*entry->dtype)),
            io::quote(whole), " must be f32, bf16 or f16, but is ",
            io::printable(entry->dtype_name));
    used_.insert(whole);
    return whole;
  }

  std::string matrix(const std::string& name, const Sizes& sizes, bool any_dtype = false) {
    require(!name.empty(), "a projection that the layer needs has an empty name");
    return take(name + ".weight", {sizes}, any_dtype);
  }
  std::string bias(const std::string& name, std::int64_t features) {
    return has(name, ".bias") ? take(name + ".bias", {{features}}) : "";
  }
  std::string vector(const std::string& name, bool required, const std::vector<Sizes>& choices) {
    return !name.empty() && (required || has(name)) ? take(name, choices) : "";
  }

  void select_qkv(Selection& found) {
    const LayerNames& names = options_.names;
    const std::pair<const std::string&, std::int64_t> parts[] = {
        {names.q, shape_.q_width()}, {names.k, shape_.k_width()}, {names.v, shape_.v_width()}};
    const auto is_original = [&](const auto& part) {
      return has_weight(part.first, ConstantKind::tensor);
    };
    const bool frozen = has_weight(names.qkv, ConstantKind::frozen);
    const bool fused =
        frozen || names.q.empty() || (has(names.qkv, ".weight") && !has(names.q, ".weight"));
    if (fused && !(frozen && std::ranges::any_of(parts, is_original))) {
      found.qkv_parts = {matrix(names.qkv, {shape_.qkv_width(), kAny})};
    } else {
      std::int64_t width = kAny;
      for (const auto& [name, features] : parts) {
        // The store knows whether originals beside a frozen weight are its own or newer.
        if (frozen && !has_weight(name, ConstantKind::tensor)) {
          found.qkv_parts.push_back(concat(prefix_, name, ".weight"));
          continue;
        }
        found.qkv_parts.push_back(matrix(name, {features, width}, frozen));
        width = catalog_.at(found.qkv_parts.back()).sizes[1];
        require(!has_weight(name, ConstantKind::frozen), io::quote(found.qkv_parts.back()),
                " is frozen on its own, but a layer needs Q, K and V as one weight");
      }
    }
    if (frozen) {
      for (const std::string& name : {names.q, names.k, names.v, names.qkv}) {
        used_.insert(concat(prefix_, name, ".weight"));
      }
    }

    if (fused && has(names.qkv, ".bias")) {
      found.qkv_biases = {{bias(names.qkv, shape_.qkv_width()), shape_.qkv_width()}};
    } else {
      for (const auto& [name, features] : parts) {
        found.qkv_biases.push_back({bias(name, features), features});
      }
    }
  }

  const Catalog& catalog_;
  std::string_view prefix_;
  LayerShape shape_;
  bool shares_kv_;
  const LayerLoadOptions& options_;
  std::set<std::string> used_;
};

}  // namespace

Catalog catalog_of(std::span<const SafetensorsFile> files, std::string_view prefix) {
  Catalog catalog;
  for (const SafetensorsFile& file : files) {
    for (const StoredTensor& stored : file.tensors()) {
      if (stored.name.starts_with(prefix)) {
        const auto [entry, added] =
            catalog.try_emplace(stored.name, Entry{stored.sizes, stored.dtype, stored.stored_dtype,
                                                   ConstantKind::tensor, &file, file.folder()});
        require(added, io::quote(stored.name), " is in both ",
                io::printable(entry->second.file->path()), " and ", io::printable(file.path()));
      }
    }
  }
  return catalog;
}

Catalog catalog_of(const Constants& constants, std::string_view prefix) {
  Catalog catalog;
  for (const std::string& name : constants.names()) {
    if (!name.starts_with(prefix)) {
      continue;
    }
    const ConstantKind kind = constants.kind(name);
    if (kind == ConstantKind::tensor) {
      const Tensor tensor = constants.tensor(name);
      catalog[name] = {{tensor.sizes().begin(), tensor.sizes().end()},
                       tensor.dtype(),
                       std::string(to_string(tensor.dtype()))};
    } else if (kind == ConstantKind::frozen) {
      const FrozenWeight weight = constants.weight(name);
      catalog[name] = {.sizes = {weight.out_features(), weight.in_features()}, .kind = kind};
    } else if (kind == ConstantKind::pruned || kind == ConstantKind::unreadable) {
      catalog[name].kind = kind;
    } else {
      continue;
    }
    catalog[name].folder = constants.folder(name);
  }
  return catalog;
}

Selection select_tensors(const Catalog& catalog, std::string_view prefix, const LayerConfig& config,
                         const LayerLoadOptions& options) {
  return Selector(catalog, prefix, config, options).select();
}

std::vector<std::string> unused_tensors(const Catalog& catalog, const Selection& found,
                                        const LayerConfig& config) {
  std::vector<std::string> names;
  for (const auto& [name, entry] : catalog) {
    // Old checkpoints hold the frequencies, which the configuration gives.
    const bool given = name.ends_with("rotary_emb.inv_freq") && config.rotary.frequencies.defined();
    if (!found.used.contains(name) && entry.kind != ConstantKind::pruned && !given) {
      names.push_back(name);
    }
  }
  return names;
}

}  // namespace flexattn::layer
