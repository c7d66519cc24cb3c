#include <algorithm>
#include <bit>
#include <memory_resource>
#include <vector>

#include "core/access.h"
#include "core/check.h"
#include "core/isa.h"
#include "core/scalar.h"
#include "core/threads.h"
#include "dispatch/one_call.h"
#include "dispatch/workspace.h"
#include "expr/graph.h"
#include "layer/checks.h"
#include "layer/head_pass.h"
#include "layer/layer.h"
#include "layer/step.h"

namespace flexattn {
namespace {

using detail::Access;
using layer::Layer;
using layer::LayerShape;

template <class Mod>
std::span<const Captured> tables_of(const Mod& mod) {
  return mod.defined() ? Access::graph(mod)->captures : std::span<const Captured>();
}

bool same_node(const expr::Node& a, const expr::Node& b) {
  return a.op == b.op && a.type == b.type && a.table == b.table && a.constant.i == b.constant.i &&
         std::bit_cast<std::uint64_t>(a.constant.f) == std::bit_cast<std::uint64_t>(b.constant.f) &&
         std::ranges::equal(a.operands(), b.operands());
}

// Layers are usually made one by one, each with mods of its own, so identity would be too strict.
template <class Mod, class SameTable>
bool same_mod(const Mod& a, const Mod& b, const SameTable& same_table) {
  const expr::Graph* x = Access::graph(a).get();
  const expr::Graph* y = Access::graph(b).get();
  return x == y || (x != nullptr && y != nullptr && x->result == y->result &&
                    std::ranges::equal(x->nodes, y->nodes, same_node) &&
                    std::ranges::equal(x->captures, y->captures, same_table, &Captured::values,
                                       &Captured::values));
}

// A run copies the captures into its bindings, which would allocate if they had long names.
ScoreMod with_unnamed_tables(ScoreMod mod) {
  if (!tables_of(mod).empty()) {
    expr::Graph graph = *Access::graph(mod);
    for (Captured& table : graph.captures) {
      table = Captured(table.values());
    }
    Access::graph(mod) = std::make_shared<const expr::Graph>(std::move(graph));
  }
  return mod;
}

// For a Plan, which reads only sizes and dtypes.
Tensor placeholder(DType dtype, const Dims& sizes) {
  static constexpr float kElement = 0;
  return Tensor(&kElement, dtype, {1}).expand(sizes);
}

void check_input(const Layer& layer, const Tensor& x) {
  layer::check_activations({"x", x});
  const std::int64_t width = layer.weights.qkv.in_features();
  require(x.rank() == 2 && x.size(1) == width, "x must be [tokens, ", width, "], but has sizes ",
          x.sizes());
}

void check_pages(const LayerShape& shape, const KeyValues& pages) {
  const auto check = [&](Named named, std::int64_t dim) {
    const auto& [name, tensor] = named;
    check_on_host(named);
    require(tensor.rank() == 4 && tensor.size(1) == shape.kv_heads && tensor.size(3) == dim, name,
            " must be [pages, ", shape.kv_heads, ", page_size, ", dim, "], but has sizes ",
            tensor.sizes());
  };
  check({"pages.k", pages.k}, shape.qk_dim);
  check({"pages.v", pages.v}, shape.v_dim);
}

bool has_pages(const KeyValues& pages) {
  return pages.k.defined() || pages.v.defined() || pages.k_scales.defined() ||
         pages.v_scales.defined();
}

}  // namespace

struct LayerPlan::State {
  bool ready = false;
  LayerShape shape;
  std::int64_t tokens = 0;
  DType dtype = DType::f32;  // Of x, the queries and attention's output.
  bool paged = false;
  Dims k_sizes;  // Of the pages.
  Dims v_sizes;
  DType k_dtype = DType::f32;
  DType v_dtype = DType::f32;
  Execution execution;  // With its thread count resolved, so that the workspace's size holds.
  Isa isa = Isa::portable;

  ScoreMod score_mod;  // The planned layer's. `options` has it with unnamed tables.
  AttentionOptions options;
  Plan attention;
  layer::StepTokens step;
  std::size_t planned_bytes = 0;

  // The steps run one after another, so they share `scratch`. Attention's output goes where the
  // projection was.
  struct Memory {
    std::byte* projected;
    std::byte* q;
    std::byte* k;
    std::byte* v;
    std::span<std::byte> bindings;
    std::span<std::byte> scratch;
  };

  // What new keys and values are rounded to, once. Quantizing starts from float32.
  DType kv_dtype() const {
    if (!paged) {
      return dtype;
    }
    return is_compute_dtype(k_dtype) && v_dtype == k_dtype ? k_dtype : DType::f32;
  }

  layer::HeadPassSizes head_sizes() const {
    return {.tokens = tokens,
            .width = std::max(shape.q_width(), shape.v_width()),
            .dim = std::max(shape.qk_dim, shape.v_dim),
            .jobs = 3,
            .threads = execution.threads};
  }

  Memory carve(const Layer& layer, Arena& arena) const {
    const auto rows = [&](DType type, std::int64_t width) {
      return arena.take<std::byte>(tokens * width * static_cast<std::int64_t>(size_of(type)));
    };
    const auto bytes = [&](std::size_t size) {
      std::byte* data = arena.take<std::byte>(static_cast<std::int64_t>(size));
      return std::span(data, data != nullptr ? size : 0);
    };
    return {rows(DType::f32, std::max(shape.qkv_width(), shape.attended_width())),
            rows(dtype, shape.q_width()),
            rows(kv_dtype(), shape.k_width()),
            rows(kv_dtype(), shape.v_width()),
            bytes((tables_of(score_mod).size() + 1) * sizeof(Binding)),
            bytes(std::max({layer.weights.qkv.workspace_bytes(tokens, execution),
                            layer::scratch_bytes(head_sizes()), attention.workspace_bytes(),
                            layer.weights.output.workspace_bytes(tokens, execution)}))};
  }

  std::size_t bytes_for(const Layer& layer) const {
    Arena arena;
    carve(layer, arena);
    return arena.used();
  }

  void prepare(const Layer& layer, const Tensor& x, const LayerStep& given,
               const Execution& where) {
    check_input(layer, x);
    shape = layer.shape;
    tokens = x.size(0);
    plan::check_limit("the number of tokens", tokens, plan::kMaxLength);
    dtype = x.dtype();
    execution = where;
    execution.threads = thread_count(where);
    isa = cpu::best_isa(where.max_isa);

    const RaggedBatch& batch = given.batch;
    KeyValues keys = given.pages;
    paged = has_pages(keys);
    if (paged) {
      check_pages(shape, keys);
      require(batch.page_table.defined(), "a step with pages needs a page_table");
      k_sizes = keys.k.sizes();
      v_sizes = keys.v.sizes();
      k_dtype = keys.k.dtype();
      v_dtype = keys.v.dtype();
    } else {
      require(!batch.page_table.defined() && !batch.kv_lens.defined() &&
                  !batch.kv_starts.defined() && !given.slots.defined(),
              "without pages a request's keys are its new tokens: leave page_table, kv_lens, "
              "kv_starts and slots unset");
      keys = {placeholder(dtype, {tokens, shape.kv_heads, shape.qk_dim}),
              placeholder(dtype, {tokens, shape.kv_heads, shape.v_dim})};
    }

    if (Access::graph(score_mod) != Access::graph(layer.config.score_mod)) {
      options.score_mod = with_unnamed_tables(layer.config.score_mod);
      score_mod = layer.config.score_mod;
    }
    options.mask_mod = layer.config.mask_mod;
    options.block_mask = layer.config.block_mask;
    options.execution = execution;
    attention.replan(placeholder(dtype, {tokens, shape.heads, shape.qk_dim}), keys, batch, options);
    step.take(given, tokens);
    planned_bytes = bytes_for(layer);
  }

  void check_layer(const Layer& layer) const {
    const LayerConfig& config = layer.config;
    require(layer.shape == shape, "the plan is for ", shape, ", but the layer has ", layer.shape);
    require(same_mod(config.mask_mod, options.mask_mod, same_view) &&
                Access::data(config.block_mask) == Access::data(options.block_mask),
            "the layer's mask is not the planned one: give each mask a plan");
    require(
        same_mod(config.score_mod, score_mod,
                 [](const Tensor& a, const Tensor& b) {
                   return a.dtype() == b.dtype() && a.sizes() == b.sizes();
                 }),
        "the layer's score mod is not the planned one: only the values in its tables may differ");
  }

  // The cache write makes its own checks first. This makes those of the steps that follow it.
  void check_run(const Layer& layer, const Tensor& x, const KeyValues& pages, const Tensor& out,
                 const LayerRunOptions& given) const {
    check_layer(layer);
    step.check_fit(layer);
    require(paged || !layer.config.shares_kv,
            "the layer shares another's keys and values, so its step needs that layer's pages");
    check_input(layer, x);
    require(x.size(0) == tokens && x.dtype() == dtype, "the plan is for ", tokens, " tokens of ",
            dtype, ", but x has ", x.size(0), " of ", x.dtype());
    require(has_pages(pages) == paged, "the plan is for a step ", paged ? "with" : "without",
            " pages, and must be run in the same form");
    if (paged) {
      check_pages(shape, pages);
      plan::check_tensor({"pages.k", pages.k}, k_dtype, k_sizes, pages.k.device());
      plan::check_tensor({"pages.v", pages.v}, v_dtype, v_sizes, pages.v.device());
    }
    const Dims sizes = {tokens, layer.weights.output.out_features()};
    layer::check_activations({"out", out});
    check_floats({"out", out}, sizes);
    if (given.residual.defined()) {
      check_floats({"the residual", given.residual}, sizes);
      layer::check_in_place(out, {"the residual", given.residual});
    }

    const Tensor workspace(given.workspace.data(), DType::u8, {std::ssize(given.workspace)});
    const std::initializer_list<Named> written_early = {{"pages.k", pages.k},
                                                        {"pages.v", pages.v},
                                                        {"pages.k_scales", pages.k_scales},
                                                        {"pages.v_scales", pages.v_scales},
                                                        {"the workspace", workspace}};
    check_outputs({{"out", out}}, written_early);
    check_outputs(written_early, {{"x", x}, {"the residual", given.residual}});
    for (const auto tables : {tables_of(layer.config.score_mod), tables_of(options.mask_mod)}) {
      for (const Captured& table : tables) {
        check_outputs(written_early, {{"a mod's table", table.values()}});
      }
    }
  }

  // Q, K and V as attention and the cache take them.
  Qkv project(const Layer& layer, const Tensor& x, const Memory& memory) const {
    const LayerWeights& held = layer.weights;
    const Tensor projected(memory.projected, DType::f32, {tokens, held.qkv.out_features()});
    linear(x, held.qkv, projected,
           {.bias = held.qkv_bias, .workspace = memory.scratch, .execution = execution});

    const Qkv from = layer::split(shape, projected);
    Qkv to{{memory.q, dtype, from.q.sizes()},
           {memory.k, kv_dtype(), {tokens, shape.kv_heads, shape.qk_dim}},
           {memory.v, kv_dtype(), {tokens, shape.kv_heads, shape.v_dim}}};
    const RmsNorm* norm = &layer.config.norm;
    const bool rotate = layer.config.rotary.frequencies.defined();
    const layer::HeadJob jobs[] = {
        {from.q, to.q, held.q_norm.defined() ? norm : nullptr, held.q_norm, rotate},
        {from.k, to.k, held.k_norm.defined() ? norm : nullptr, held.k_norm, rotate},
        {from.v, to.v, held.v_norm.defined() ? norm : nullptr, held.v_norm}};
    layer::run_head_pass({.sizes = head_sizes(),
                          .jobs = std::span(jobs).first(layer.config.shares_kv ? 1 : 3),
                          .rotary = rotate ? &layer.config.rotary : nullptr,
                          .positions = step.positions(),
                          .lengths = step.rotary_lengths(),
                          .pool = execution.pool,
                          .isa = isa},
                         memory.scratch.data());
    return to;
  }

  // Returns [tokens, heads * v_dim].
  Tensor attend(const Layer& layer, const Tensor& q, const KeyValues& keys,
                const Memory& memory) const {
    std::pmr::monotonic_buffer_resource room(memory.bindings.data(), memory.bindings.size(),
                                             std::pmr::null_memory_resource());
    std::pmr::vector<Binding> bindings(&room);
    const std::span<const Captured> tables = tables_of(layer.config.score_mod);
    bindings.reserve(tables.size());
    for (std::size_t index = 0; index < tables.size(); ++index) {
      bindings.push_back({tables_of(options.score_mod)[index], tables[index].values()});
    }
    attention.run(q, keys, {memory.projected, dtype, {tokens, shape.heads, shape.v_dim}},
                  {.scale = layer.config.scale,
                   .sinks = layer.weights.sinks,
                   .captures = bindings,
                   .workspace = memory.scratch});
    return {memory.projected, dtype, {tokens, shape.attended_width()}};
  }

  void run(const Layer& layer, const Tensor& x, const KeyValues& pages, const Tensor& out,
           const LayerRunOptions& given) const {
    check_run(layer, x, pages, out, given);
    const dispatch::Workspace workspace(given.workspace, bytes_for(layer));
    Arena arena(workspace.data());
    const Memory memory = carve(layer, arena);

    const auto [q, k, v] = project(layer, x, memory);
    if (paged && !layer.config.shares_kv) {
      step.write(pages, k, v, execution);
    }
    linear(attend(layer, q, paged ? pages : KeyValues{k, v}, memory), layer.weights.output, out,
           {.bias = layer.weights.output_bias,
            .residual = given.residual,
            .workspace = memory.scratch,
            .execution = execution});
  }
};

LayerPlan::LayerPlan() = default;
LayerPlan::LayerPlan(LayerPlan&& other) noexcept = default;
LayerPlan& LayerPlan::operator=(LayerPlan&& other) noexcept = default;
LayerPlan::~LayerPlan() = default;

LayerPlan::LayerPlan(const AttentionLayer& layer, const Tensor& x, const LayerStep& step,
                     const Execution& execution) {
  replan(layer, x, step, execution);
}

void LayerPlan::replan(const AttentionLayer& layer, const Tensor& x, const LayerStep& step,
                       const Execution& execution) {
  guarded([&] {
    if (state_ == nullptr) {
      state_ = std::make_unique<State>();
    }
    state_->ready = false;
    state_->prepare(layer::layer_of(layer), x, step, execution);
    state_->ready = true;
  });
}

void LayerPlan::run(const AttentionLayer& layer, const Tensor& x, const KeyValues& pages,
                    const Tensor& out, const LayerRunOptions& options) const {
  guarded([&] { planned().run(layer::layer_of(layer), x, pages, out, options); });
}

void LayerPlan::run(const AttentionLayer& layer, const Tensor& x, KvCache& cache, int index,
                    const Tensor& out, const LayerRunOptions& options) const {
  run(layer, x, cache.layer(index), out, options);
}

void AttentionLayer::forward(const Tensor& x, const LayerStep& step, const Tensor& out,
                             const LayerOptions& options) const {
  guarded([&] {
    const Layer& layer = layer::layer_of(*this);
    LayerPlan::State plan;
    plan.attention = detail::OneCall::plan();
    plan.prepare(layer, x, step, options.execution);
    plan.run(layer, x, step.pages, out, {.residual = options.residual});
  });
}

const LayerPlan::State& LayerPlan::planned() const {
  require(state_ != nullptr && state_->ready, "the layer plan is empty");
  return *state_;
}

std::size_t LayerPlan::workspace_bytes() const {
  return dispatch::Workspace::padded(planned().planned_bytes);
}

std::size_t LayerPlan::workspace_bytes(const AttentionLayer& layer) const {
  return guarded([&] {
    planned().check_layer(layer::layer_of(layer));
    return dispatch::Workspace::padded(planned().bytes_for(layer::layer_of(layer)));
  });
}

std::string LayerPlan::explain() const { return planned().attention.explain(); }

}  // namespace flexattn
