// Expressions, mods and block masks.

#include <nanobind/stl/variant.h>

#include <algorithm>
#include <array>

#include "core/access.h"
#include "expr/operations.h"
#include "expr/parse.h"
#include "expr/term.h"
#include "flexattn/masks.h"
#include "flexattn/scores.h"
#include "mask/drawing.h"
#include "python/bindings.h"
#include "python/mod_cache.h"

namespace flexattn::python {
namespace {

constexpr std::array<std::pair<const char*, Tensor BlockIndices::*>, 8> kIndexTensors = {{
    {"kv_num_blocks", &BlockIndices::kv_num_blocks},
    {"kv_indices", &BlockIndices::kv_indices},
    {"full_kv_num_blocks", &BlockIndices::full_kv_num_blocks},
    {"full_kv_indices", &BlockIndices::full_kv_indices},
    {"q_num_blocks", &BlockIndices::q_num_blocks},
    {"q_indices", &BlockIndices::q_indices},
    {"full_q_num_blocks", &BlockIndices::full_q_num_blocks},
    {"full_q_indices", &BlockIndices::full_q_indices},
}};

Expr constant(nb::handle value) {
  if (PyBool_Check(value.ptr())) {
    return value.is(Py_True);
  }
  if (!PyLong_Check(value.ptr())) {
    return nb::cast<double>(value);
  }
  std::int64_t integer = 0;
  if (!nb::try_cast(value, integer)) {
    fail(ErrorCode::bad_expression, "an integer in a mod must fit 64 bits");
  }
  return integer;
}

Expr call(std::string_view name, const Expr& x, const Expr* y, const Expr* z) {
  const auto found = std::ranges::find(expr::forms(), name, &expr::Form::name);
  require(found != expr::forms().end(), "there is no operation '", name, "'");
  return expr::record(found->fn, expr::Language::numpy,
                      {x, y != nullptr ? *y : Expr(), z != nullptr ? *z : Expr()});
}

// The name and arity of each operation that text calls by that same name.
nb::list functions() {
  nb::list list;
  for (const expr::Form& form : expr::forms()) {
    if (form.syntax.function == form.name) {
      list.append(nb::make_tuple(form.name, form.arity));
    }
  }
  return list;
}

// Whether the mod depends on the batch entry "b", or on the head "h".
template <class Mod>
bool reads(const Mod& mod, std::string_view leaf) {
  require(leaf == "b" || leaf == "h", "'", leaf, "' is neither b nor h");
  return mod.defined() &&
         (detail::Access::graph(mod)->uses() & (leaf == "b" ? expr::kUsesB : expr::kUsesH)) != 0;
}

template <class Mod>
Mod parse_pytorch(std::string_view text, const std::vector<Captured>& captures) {
  const auto type = std::is_same_v<Mod, MaskMod> ? expr::Type::boolean : expr::Type::float32;
  return Mod([&](const auto&...) {
    return guarded([&] { return expr::parse(text, captures, type, expr::Language::pytorch); });
  });
}

void bind_expressions(nb::module_& module) {
  nb::class_<Expr>(module, "Expr")
      .def("__init__", [](Expr* self, nb::handle value) { new (self) Expr(constant(value)); })
      .def("type", [](const Expr& self) { return static_cast<int>(self.type()); });
  module.def("call", call, nb::arg("name"), nb::arg("x"), nb::arg("y") = nb::none(),
             nb::arg("z") = nb::none());
  // Without defaults, nanobind takes its quick way.
  module.def("call_binary", [](std::string_view name, const Expr& x, const Expr& y) {
    return call(name, x, &y, nullptr);
  });
  module.def("functions", functions);
  module.def("leaves", [] {
    const detail::Leaves at = detail::leaves();
    return std::vector<Expr>{at.score, at.b, at.h, at.q, at.kv};
  });

  nb::class_<Captured>(module, "Captured")
      .def("__init__",
           [](Captured* self, nb::handle values, const std::string& name) {
             new (self) Captured(to_tensor(values, name.empty() ? "a table" : name), name);
           })
      .def("name", &Captured::name)
      .def("rank", [](const Captured& self) { return self.values().rank(); })
      .def("values", [](const Captured& self) { return self.values(); })
      .def("renamed", expr::renamed)
      .def("read", [](const Captured& self, const std::vector<Expr>& at) { return self.read(at); });
}

template <class Mod>
void bind_mod(nb::module_& module, const char* name) {
  nb::class_<Mod>(module, name)
      .def("__init__", [](Mod* self, const Expr& result) { new (self) Mod(mod_of<Mod>(result)); })
      .def_static("parse", &Mod::parse)
      .def_static("parse_pytorch", parse_pytorch<Mod>)
      .def("call", &Mod::operator())
      .def("reads", reads<Mod>)
      .def("captures", &Mod::captures)
      .def("text", [](const Mod& self) { return to_string(self); });
}

void bind_ready_made(nb::module_& module) {
  module.def("causal", masks::causal)
      .def("sliding_window", masks::sliding_window)
      .def("window", masks::window)
      .def("prefix_lm",
           [](const std::variant<std::int64_t, Tensor>& length) {
             return std::visit([](const auto& given) { return masks::prefix_lm(given); }, length);
           })
      .def("document", [](const Tensor& ids) { return masks::document(ids); })
      .def("chunked", masks::chunked)
      .def("dilated", masks::dilated)
      .def("padding", [](const Tensor& lengths) { return masks::padding(lengths); })
      .def("neighborhood_2d",
           [](std::int64_t height, std::int64_t width, std::int64_t kernel_height,
              std::int64_t kernel_width) {
             return masks::neighborhood_2d({height, width, kernel_height, kernel_width});
           })
      .def("dense", masks::dense)
      .def("alibi",
           [](const std::variant<std::int64_t, Captured>& slopes) {
             return std::visit([](const auto& given) { return scores::alibi(given); }, slopes);
           })
      .def("softcap", scores::softcap)
      .def("relative_position", scores::relative_position)
      .def("bias_table",
           [](const Captured& table, std::optional<std::int64_t> center) {
             return scores::bias_table(table, center);
           })
      .def("dense_bias", [](const Captured& bias) { return scores::dense_bias(bias); });
}

BlockMaskOptions to_mask_options(const nb::dict& fields) {
  BlockMaskOptions options;
  Fields(fields)
      .read("batch", options.batch)
      .read("heads", options.heads)
      .read("q_len", options.q_len)
      .read("kv_len", options.kv_len)
      .read("q_block", options.q_block)
      .read("kv_block", options.kv_block)
      .read(options.execution)
      .finish();
  return options;
}

BlockMask create_mask(const MaskMod& mod, const nb::dict& fields) {
  const BlockMaskOptions options = to_mask_options(fields);
  const WithoutGil released;
  return BlockMask::create(mod, options);
}

BlockMask from_indices(const nb::dict& tensors, const std::optional<MaskMod>& mod,
                       const nb::dict& fields) {
  BlockIndices indices;
  Fields reader(tensors);
  for (const auto& [name, member] : kIndexTensors) {
    reader.read(name, indices.*member);
  }
  reader.finish();
  const BlockMaskOptions options = to_mask_options(fields);
  const WithoutGil released;
  return BlockMask::from_indices(indices, mod.value_or(MaskMod()), options);
}

nb::dict to_indices(const BlockMask& mask) {
  const BlockIndices indices = [&] {
    const WithoutGil released;
    return mask.to_indices();
  }();
  nb::dict tensors;
  for (const auto& [name, member] : kIndexTensors) {
    tensors[name] = Tensor(indices.*member);
  }
  return tensors;
}

std::string draw(const BlockMask& shown, std::int64_t b, std::int64_t h, std::int64_t max_cells,
                 const std::optional<std::string>& svg_title) {
  constexpr std::int64_t kMaxCells = 1024;
  require(max_cells >= 1 && max_cells <= kMaxCells, "max_cells must be from 1 to ", kMaxCells,
          ", not ", max_cells);
  shown.block(b, h, 0, 0);  // Throws unless the plane exists and has blocks.
  const mask::Picture picture = mask::picture_of(shown, max_cells, {b, h});
  return svg_title ? mask::draw_svg(picture, *svg_title) : mask::draw_text(picture);
}

void bind_block_mask(nb::module_& module) {
  nb::class_<BlockMask>(module, "BlockMask")
      .def_static("create", create_mask)
      .def_static("from_indices", from_indices)
      .def("to_indices", to_indices)
      .def("slice", &BlockMask::slice, ReleaseGil())
      .def(
          "with_mask_mod",
          [](const BlockMask& self, const MaskMod& mod, bool live) {
            return live ? self.with_live_mask_mod(mod) : self.with_mask_mod(mod);
          },
          ReleaseGil())
      .def("batch", &BlockMask::batch)
      .def("heads", &BlockMask::heads)
      .def("q_len", &BlockMask::q_len)
      .def("kv_len", &BlockMask::kv_len)
      .def("q_block", &BlockMask::q_block)
      .def("kv_block", &BlockMask::kv_block)
      .def("q_blocks", &BlockMask::q_blocks)
      .def("kv_blocks", &BlockMask::kv_blocks)
      .def("mask_mod", [](const BlockMask& self) { return self.mask_mod(); })
      .def("block",
           [](const BlockMask& self, std::int64_t b, std::int64_t h, std::int64_t row,
              std::int64_t column) { return static_cast<int>(self.block(b, h, row, column)); })
      .def("sparsity", &BlockMask::sparsity, ReleaseGil())
      .def("bytes", &BlockMask::bytes)
      .def("draw", draw, ReleaseGil());
}

}  // namespace

void bind_mods(nb::module_& module) {
  bind_expressions(module);
  bind_mod<MaskMod>(module, "MaskMod");
  bind_mod<ScoreMod>(module, "ScoreMod");
  bind_ready_made(module);
  bind_block_mask(module);
}

}  // namespace flexattn::python
