#include "plan/checks.h"

#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "core/scalar.h"
#include "expr/widen.h"
#include "plan/listing.h"
#include "plan/selection.h"

namespace flexattn::plan {
namespace {

void check_device(std::string_view name, Device found, Device device) {
  require(found == device, name, " is on ", found, ", but q is on ", device);
}

bool on_host(const Tensor& tensor) { return tensor.device().type == DeviceType::cpu; }

void check_block_mask(const Problem& problem, const mask::BlockMaskData& mask, bool exact) {
  const std::int64_t batch = std::ssize(problem.requests);
  require(mask.batch.value_or(batch) == batch, "the block mask is for a batch of ",
          mask.batch.value_or(0), ", but the call has ", batch);
  if (mask.heads) {
    const Span heads = Span{0, problem.heads}.shifted(problem.head_offset);
    require(exact ? *mask.heads == problem.heads : Span{0, *mask.heads}.contains(heads),
            "the block mask is for ", *mask.heads, " heads, but the call has heads [", heads.begin,
            ", ", heads.end, ")");
  }
  for (std::int64_t b = 0; b < batch; ++b) {
    const Request& request = problem.requests[b];
    require(!exact || (mask.q_len == request.q_len && mask.kv_len == request.kv_len),
            "the block mask is for ", mask.q_len, " x ", mask.kv_len, ", but the tensors are ",
            request.q_len, " x ", request.kv_len, " (to use a part of it, give q_offset)");
    const Span queries = Span{0, request.q_len}.shifted(request.q_position);
    const Span keys = Span{0, request.kv_len}.shifted(problem.kv_offset);
    require(queries.empty() || (Span{0, mask.q_len}.contains(queries) &&
                                (keys.empty() || Span{0, mask.kv_len}.contains(keys))),
            "the block mask is for ", mask.q_len, " x ", mask.kv_len, ", but batch entry ", b,
            " has queries at [", queries.begin, ", ", queries.end, ") and keys at [", keys.begin,
            ", ", keys.end, ")");
  }
}

Rows bind_sinks(const Problem& problem, const Place& place, const Tensor& sinks) {
  if (!sinks.defined()) {
    return {};
  }
  require(is_float(sinks.dtype()), "sinks must hold floats, not ", sinks.dtype());
  place.check({"sinks", sinks}, sinks.dtype(), {problem.heads});
  return {.data = static_cast<std::byte*>(const_cast<void*>(sinks.data())),
          .dtype = sinks.dtype(),
          .head_step = sinks.stride(0) * static_cast<std::int64_t>(size_of(sinks.dtype()))};
}

// Sets the scale, the sinks and the score mod's tables.
void bind_values(const Problem& problem, const Place& place, const RunOptions& options,
                 std::initializer_list<Named> outputs, std::span<expr::Table> tables,
                 Arguments& arguments) {
  arguments.scale = options.scale.value_or(
      1 / std::sqrt(static_cast<double>(std::max<std::int64_t>(problem.qk_dim, 1))));
  require(std::abs(arguments.scale) <= std::numeric_limits<float>::max(),
          "the scale must be finite in float32, but is ", arguments.scale);
  arguments.dropout = {problem.dropout, options.dropout_seed.value_or(0)};
  arguments.sinks = bind_sinks(problem, place, options.sinks);
  check_apart(outputs, {"sinks", options.sinks});

  const expr::Graph* graph = problem.score_graph();
  for (const Binding& binding : options.captures) {
    require(graph != nullptr && std::ranges::count(graph->captures, binding.captured) > 0,
            "cannot bind '", binding.captured.name(), "': the score mod does not capture it");
    require(std::ranges::count(options.captures, binding.captured, &Binding::captured) == 1, "'",
            binding.captured.name(), "' is bound twice");
  }
  const auto bound = [&](std::size_t index) -> const Tensor& {
    return values_of(graph->captures[index], options.captures);
  };
  for (std::size_t index = 0; index < tables.size(); ++index) {
    const Tensor& captured = graph->captures[index].values();
    const Named table{graph->names[index], bound(index)};
    check_tensor(table, captured.dtype(), captured.sizes(), table.tensor.device());
    // A GPU's backend uploads the tables that were captured on the host.
    if (!on_host(table.tensor)) {
      place.check(table);
    }
    require(on_host(table.tensor) == on_host(captured), "'", table.name, "' was captured on ",
            captured.device(), ", but is bound to values on ", table.tensor.device());
    check_apart(outputs, table);
  }
  if (const expr::Graph* mask = problem.mask_graph()) {
    for (std::size_t index = 0; index < mask->captures.size(); ++index) {
      const Tensor& values = mask->captures[index].values();
      if (problem.mask_tables()[index].data == values.data()) {  // Viewed, not copied.
        check_apart(outputs, {mask->names[index], values});
      }
      // Host tables can be uploaded, but no backend reads those of another device.
      if (!on_host(values)) {
        place.check({mask->names[index], values});
      }
    }
  }
  // `tables` is in the workspace, so this is the run's first write.
  for (std::size_t index = 0; index < tables.size(); ++index) {
    std::construct_at(&tables[index], expr::Table::of(bound(index)));
  }
  arguments.score_tables = tables;
}

Dims without_last(const Dims& sizes) { return std::span(sizes.begin(), sizes.end() - 1); }

}  // namespace

void check_limit(std::string_view what, std::int64_t value, std::int64_t limit) {
  if (value > limit || value < -limit) {
    fail(ErrorCode::limit_exceeded, what, " is ", value, ", past the limit of ", limit);
  }
}

void check_tensor(Named named, DType dtype, const Dims& sizes, Device device) {
  const Tensor& tensor = named.tensor;
  check_sizes(named, sizes);
  require(tensor.dtype() == dtype, named.name, " must be ", dtype, ", but is ", tensor.dtype());
  check_device(named.name, tensor.device(), device);
}

void Place::check(Named named) const {
  check_device(named.name, normalized(named.tensor.device()), device);
}

void Place::check(Named named, DType dtype, const Dims& sizes) const {
  check_tensor(named, dtype, sizes, named.tensor.device());
  check(named);
}

Integers::Integers(Named named, std::int64_t count) : tensor_(named.tensor) {
  check_on_host(named);
  require(is_integer(tensor_.dtype()), named.name, " must hold integers, not ", tensor_.dtype());
  check_sizes(named, {count});
}

std::int64_t Integers::operator[](std::int64_t index) const {
  return load_int(tensor_.data(), tensor_.dtype(), index * tensor_.strides()[0]);
}

void set_types(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options,
               Problem& problem) {
  for (const Named& stored : {Named{"k", k}, Named{"v", v}}) {
    const DType dtype = stored.tensor.dtype();
    if (q.dtype() == DType::f64) {
      require(dtype == DType::f64, stored.name, " must be f64 as q is, but is ", dtype);
    } else {
      require(is_stored_dtype(dtype), stored.name, " must be ", kStoredDTypes, ", but is ", dtype);
    }
    check_device(stored.name, stored.tensor.device(), q.device());
  }
  flexattn::to_string(options.products);  // It refuses an unknown number.
  require(options.dropout >= 0 && options.dropout <= 1, "dropout must be from 0 to 1, but is ",
          options.dropout);
  problem.dtype = q.dtype();
  problem.k_dtype = k.dtype();
  problem.v_dtype = v.dtype();
  problem.products = options.products;
  problem.dropout = options.dropout;
}

void check_heads(const Problem& problem) {
  require(is_compute_dtype(problem.dtype) || problem.dtype == DType::f64,
          "q must be f32, bf16, f16 or f64, but is ", problem.dtype);
  require(problem.kv_heads > 0 ? problem.heads % problem.kv_heads == 0 : problem.heads == 0,
          "q has ", problem.heads, " heads, which is no multiple of the ", problem.kv_heads,
          " KV heads");
  check_limit("the number of heads", problem.heads, kMaxHeads);
  check_limit("the head size", std::max(problem.qk_dim, problem.v_dim), kMaxHeadSize);
  check_limit("head_offset", problem.head_offset, kMaxHeads);
  check_limit("kv_offset", problem.kv_offset, kMaxPosition);
}

void set_mods(const ScoreMod& score_mod, const MaskMod& mask_mod, const BlockMask& block_mask,
              bool exact, Problem& problem) {
  require(!mask_mod.defined() || !block_mask.defined(),
          "give mask_mod or block_mask, not both: combine the mods with & instead");
  problem.score_mod = problem.dtype == DType::f64 ? expr::widened(score_mod) : score_mod;
  problem.block_mask = block_mask;
  problem.mask_mod = block_mask.defined() ? problem.blocks()->mod : mask_mod;
  if (block_mask.defined()) {
    check_block_mask(problem, *problem.blocks(), exact);
  } else if (mask_mod.defined() && problem.kept) {
    problem.mask_snapshot.take(*problem.mask_graph());
  } else if (mask_mod.defined() && problem.device.type != DeviceType::cpu &&
             !std::ranges::all_of(problem.mask_graph()->captures, on_host, &Captured::values)) {
    problem.mask_snapshot.borrow(*problem.mask_graph());
  } else if (mask_mod.defined()) {
    problem.mask_snapshot.view(*problem.mask_graph(), Listing::keys_to_bound(problem));
  }
}

const Tensor& values_of(const Captured& captured, std::span<const Binding> bindings) {
  const auto binding = std::ranges::find(bindings, captured, &Binding::captured);
  return binding != bindings.end() ? binding->values : captured.values();
}

Arguments bind(const Problem& problem, const Sizes& sizes, const Tensor& q, const KeyValues& kv,
               const Tensor& out, const RunOptions& options, std::span<expr::Table> tables,
               Device (*normalized)(Device)) {
  const Place place{problem.device, normalized};
  place.check({"q", q}, problem.dtype, sizes.q);
  place.check({"k", kv.k}, problem.k_dtype, sizes.k);
  place.check({"v", kv.v}, problem.v_dtype, sizes.v);
  const auto check_scales = [&](Named scales, DType dtype, const Dims& rows) {
    if (has_row_scales(dtype)) {
      place.check(scales, DType::f32, without_last(rows));
    } else {
      require(!scales.tensor.defined(), scales.name, " go with i8 or fp8_e4m3, not with ", dtype);
    }
  };
  check_scales({"k_scales", kv.k_scales}, problem.k_dtype, sizes.k);
  check_scales({"v_scales", kv.v_scales}, problem.v_dtype, sizes.v);
  require(out.dtype() == DType::f32 || out.dtype() == problem.dtype, "out must be f32 or q's ",
          problem.dtype, ", but is ", out.dtype());
  Dims out_sizes = sizes.q;
  out_sizes[out_sizes.size() - 1] = problem.v_dim;
  place.check({"out", out}, out.dtype(), out_sizes);
  const Tensor workspace(options.workspace.data(), DType::u8, {std::ssize(options.workspace)},
                         {.device = problem.device});
  // On the host a fault is thrown, so there is no status.
  const Tensor status = problem.device.type != DeviceType::cpu ? options.status : Tensor();
  if (status.defined()) {
    require(status.numel() == 1, "status must have one element, but has sizes ", status.sizes());
    place.check({"status", status}, DType::i32, status.sizes());
  }
  const std::initializer_list<Named> outputs = {{"out", out},
                                                {"lse", options.lse},
                                                {"max_scores", options.max_scores},
                                                {"status", status},
                                                {"the workspace", workspace}};
  for (const Named& per_row : std::span(outputs).subspan(1, 2)) {
    if (per_row.tensor.defined()) {
      const bool doubles = problem.dtype == DType::f64 && per_row.tensor.dtype() == DType::f64;
      place.check(per_row, doubles ? DType::f64 : DType::f32, without_last(sizes.q));
    }
  }
  check_outputs(outputs, {{"q", q},
                          {"k", kv.k},
                          {"v", kv.v},
                          {"k_scales", kv.k_scales},
                          {"v_scales", kv.v_scales},
                          {"selected", options.selected}});

  const bool packed_keys = problem.ragged && problem.page_size == 0;
  Arguments arguments;
  arguments.q = Rows::of(q, problem.ragged);
  arguments.k = Rows::of(kv.k, packed_keys);
  arguments.v = Rows::of(kv.v, packed_keys);
  arguments.k_scales = Rows::of(kv.k_scales, packed_keys);
  arguments.v_scales = Rows::of(kv.v_scales, packed_keys);
  if (problem.picks_rows && problem.page_size > 0) {
    for (Rows* rows : {&arguments.k, &arguments.v, &arguments.k_scales, &arguments.v_scales}) {
      rows->request_step = rows->token_step;
    }
  }
  arguments.out = Rows::of(out, problem.ragged);
  arguments.lse = Rows::of(options.lse, problem.ragged);
  arguments.max_scores = Rows::of(options.max_scores, problem.ragged);
  arguments.selected = bind_selection(problem, sizes.q, options.selected);
  arguments.stream = options.stream.value_or(nullptr);
  arguments.status = status.defined() ? status.data_as<std::int32_t>() : nullptr;
  bind_values(problem, place, options, outputs, tables, arguments);
  return arguments;
}

}  // namespace flexattn::plan
