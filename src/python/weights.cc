// Frozen weights, the store of constants, and safetensors files.

#include <nanobind/stl/map.h>
#include <nanobind/stl/variant.h>

#include <functional>

#include "flexattn/constants.h"
#include "io/header.h"
#include "python/bindings.h"

namespace flexattn::python {
namespace {

using Constant = std::variant<Tensor, FrozenWeight, MaskMod, ScoreMod, BlockMask>;
using SharedConstants = Shared<Constants>;

void bind_files(nb::module_& module) {
  nb::class_<SafetensorsFile>(module, "SafetensorsFile")
      .def_static("open",
                  [](const nb::bytes& path) {
                    const std::string text = path_of(path);
                    const WithoutGil released;
                    return SafetensorsFile::open(text);
                  })
      .def("metadata", &SafetensorsFile::metadata)
      .def("names",
           [](const SafetensorsFile& self) {
             nb::list names;
             for (const StoredTensor& tensor : self.tensors()) {
               names.append(tensor.name);
             }
             return names;
           })
      .def("describe",
           [](const SafetensorsFile& self, std::string_view name) {
             const StoredTensor* tensor = self.find(name);
             require(tensor != nullptr, "there is no such tensor");
             return nb::make_tuple(tensor->stored_dtype, tensor->sizes,
                                   io::why_unreadable(*tensor).empty());
           })
      .def("read", &SafetensorsFile::read, ReleaseGil())
      .def("read_bytes", &SafetensorsFile::read_bytes, ReleaseGil());
  module.def("save_safetensors",
             [](const nb::bytes& path, const std::map<std::string, Tensor>& tensors,
                const SafetensorsMetadata& metadata) {
               const std::string text = path_of(path);
               const WithoutGil released;
               save_safetensors(text, tensors, metadata);
             });
}

FrozenWeight freeze(const std::vector<Tensor>& parts, const nb::dict& fields) {
  const FreezeOptions options = to_freeze_options(fields);
  const WithoutGil released;
  return FrozenWeight::freeze(parts, options);
}

void multiply(nb::handle x, const FrozenWeight& weight, nb::handle out, const nb::dict& fields) {
  const Tensor input = to_tensor(x, "x");
  const Tensor output = to_tensor(out, "out");
  LinearOptions options;
  Fields(fields)
      .read("bias", options.bias)
      .read("residual", options.residual)
      .read_threads(options.execution.threads)
      .finish();
  const WithoutGil released;
  linear(input, weight, output, options);
}

void bind_linear(nb::module_& module) {
  nb::class_<FrozenWeight>(module, "FrozenWeight")
      .def_static("freeze", freeze)
      .def("shape",
           [](const FrozenWeight& self) {
             return std::pair(self.out_features(), self.in_features());
           })
      .def("dtype", [](const FrozenWeight& self) { return to_string(self.dtype()); })
      .def("provider", [](const FrozenWeight& self) { return to_string(self.provider()); })
      .def("isa", [](const FrozenWeight& self) { return to_string(self.isa()); })
      .def("sparsity", &FrozenWeight::sparsity)
      .def("bytes", &FrozenWeight::bytes)
      .def("unpack", &FrozenWeight::unpack, ReleaseGil());
  module.def("linear", multiply);
  module.def(
      "prune_blocks",
      [](const Tensor& weight, double sparsity, std::int64_t rows, std::int64_t columns) {
        return prune_blocks(weight,
                            {.sparsity = sparsity, .block_rows = rows, .block_columns = columns});
      },
      ReleaseGil());
}

Constant constant_of(const Constants& store, std::string_view name, bool original) {
  switch (original ? ConstantKind::tensor : store.kind(name)) {
    case ConstantKind::frozen:
      return store.weight(name);
    case ConstantKind::mask_mod:
      return store.mask_mod(name);
    case ConstantKind::score_mod:
      return store.score_mod(name);
    case ConstantKind::block_mask:
      return store.block_mask(name);
    default:
      return store.tensor(name);
  }
}

nb::tuple freeze_constants(SharedConstants& self, const std::vector<nb::dict>& given,
                           const nb::dict& fields) {
  std::vector<FreezeRequest> requests;
  for (const nb::dict& each : given) {
    FreezeRequest& request = requests.emplace_back();
    Fields(each)
        .read("name", request.name)
        .read("parts", request.parts)
        .read("scales", request.scales)
        .finish();
  }
  const FreezeOptions options = to_freeze_options(fields);
  const FreezeReport report = self.write([&](Constants& store) {
    return store.freeze(std::span<const FreezeRequest>(requests), options);
  });
  nb::list entries;
  for (const FreezeReport::Entry& entry : report.entries) {
    entries.append(nb::make_tuple(entry.name, to_string(entry.outcome), entry.reason, entry.bytes));
  }
  return nb::make_tuple(entries, report.freed_bytes, report.kept_bytes, report.packed_bytes,
                        to_string(report));
}

void bind_constants(nb::module_& module) {
  nb::class_<SharedConstants>(module, "Constants")
      .def(nb::init<>())
      .def("set",
           [](SharedConstants& self, std::string_view name, const Constant& value) {
             self.write([&](Constants& store) {
               std::visit([&](const auto& held) { store.set(name, held); }, value);
             });
           })
      .def("get",
           [](const SharedConstants& self, std::string_view name, bool original) {
             return self.read(
                 [&](const Constants& store) { return constant_of(store, name, original); });
           })
      .def("load",
           [](SharedConstants& self, const SafetensorsFile& file, std::string_view prefix) {
             self.write([&](Constants& store) { store.load(file, prefix); });
           })
      .def("erase",
           [](SharedConstants& self, std::string_view name) {
             self.write([&](Constants& store) { store.erase(name); });
           })
      .def("contains",
           [](const SharedConstants& self, std::string_view name) {
             return self.read([&](const Constants& store) { return store.contains(name); });
           })
      .def("names",
           [](const SharedConstants& self) { return self.read(std::mem_fn(&Constants::names)); })
      .def("kind",
           [](const SharedConstants& self, std::string_view name) {
             return self.read(
                 [&](const Constants& store) { return static_cast<int>(store.kind(name)); });
           })
      .def("freeze", freeze_constants);
}

}  // namespace

std::string path_of(const nb::bytes& path) {
  std::string text(path.c_str(), path.size());
  require(text.find('\0') == std::string::npos, "a path cannot hold a null byte");
  return text;
}

FreezeOptions to_freeze_options(const nb::dict& fields) {
  FreezeOptions options;
  Fields(fields)
      .read("dtype", options.dtype)
      .read("scales", options.scales)
      .read(options.execution)
      .finish();
  return options;
}

void bind_weights(nb::module_& module) {
  bind_files(module);
  bind_linear(module);
  bind_constants(module);
}

}  // namespace flexattn::python
