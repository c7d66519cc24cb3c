#include "flexattn/attention.h"

#include "core/check.h"
#include "dispatch/chosen_executor.h"
#include "dispatch/one_call.h"
#include "dispatch/recent_plans.h"
#include "dispatch/run_options.h"
#include "dispatch/workspace.h"
#include "plan/cached_step.h"
#include "plan/dense.h"
#include "plan/ragged.h"
#include "plan/status.h"

namespace flexattn {
namespace {

using dispatch::normalized;

// A call after its checks.
struct Call {
  plan::Problem problem;
  plan::Sizes sizes;
  plan::CachedStep step;  // For paged keys.

  void describe(const Tensor& q, const Tensor& k, const Tensor& v,
                const AttentionOptions& options) {
    sizes = plan::describe_dense(normalized(q), normalized(k), normalized(v), options, problem);
  }

  void describe(const Tensor& q, const KeyValues& kv, const RaggedBatch& batch,
                const AttentionOptions& options) {
    const cache::LayerAccess pages(batch.page_table.defined() ? kv : KeyValues());
    const std::uint64_t number = pages.step(batch);
    sizes = plan::describe_ragged(normalized(q), {normalized(kv.k), normalized(kv.v)}, batch,
                                  options, problem);
    problem.placement = pages.placement_of(kv.k);
    step = {number, pages, problem};
  }

  static bool serves(const Call& /*other*/) { return true; }
};

struct Planned : dispatch::ChosenExecutor<&plan::BackendEntry::make_executor> {
  Call call;

  struct Scratch {
    std::span<expr::Table> tables;
    std::byte* backend;
  };

  bool on_host() const { return call.problem.device.type == DeviceType::cpu; }

  // Host memory. A GPU's executor has its workspace apart.
  Scratch carve(Arena& arena) const {
    const expr::Graph* graph = call.problem.score_graph();
    const std::size_t tables = graph != nullptr ? graph->captures.size() : 0;
    return {{arena.take<expr::Table>(static_cast<std::int64_t>(tables)), tables},
            arena.take<std::byte>(on_host() ? static_cast<std::int64_t>(executor->workspace_bytes())
                                            : 0)};
  }

  std::size_t scratch_bytes() const {
    Arena arena;
    carve(arena);
    return arena.used();
  }

  std::size_t workspace_bytes() const {
    return on_host() ? dispatch::Workspace::padded(scratch_bytes()) : executor->workspace_bytes();
  }

  void prepare(const Execution& execution) {
    choose(call.problem, execution);
    executor->prepare(call.problem, execution);
    explain_if_verbose(call.problem, workspace_bytes());
  }

  void run(bool ragged, const Tensor& q, const KeyValues& kv, const Tensor& out,
           const RunOptions& options) const {
    const plan::Problem& problem = call.problem;
    dispatch::check_form(problem, ragged);
    const std::span<std::byte> given = options.workspace;
    require(on_host() || given.data() == nullptr || given.size() >= executor->workspace_bytes(),
            "the workspace has ", given.size(), " bytes, but the plan needs ",
            executor->workspace_bytes());
    const dispatch::Workspace workspace(on_host() ? given : std::span<std::byte>(),
                                        scratch_bytes());
    Arena arena(workspace.data());
    const Scratch scratch = carve(arena);
    plan::Arguments arguments =
        plan::bind(problem, call.sizes, q, kv, out, options, scratch.tables, normalized);
    std::optional<cache::LayerAccess> pages;
    if (problem.ragged && problem.page_size > 0) {
      call.step.start_run(pages.emplace(kv), problem);
      arguments.k_offsets = pages->offsets_of(kv.k);
      arguments.v_offsets = pages->offsets_of(kv.v);
    } else {
      cache::check_not_centered({"k", kv.k});
      cache::check_not_centered({"v", kv.v});
    }
    executor->run(arguments, on_host() ? scratch.backend : given.data());
  }
};

}  // namespace

struct Plan::State {
  Planned planned;
  bool ready = false;
  bool one_call = false;
  RunOptions defaults;

  template <class... Operands>
  static void replan(Plan& plan, const AttentionOptions& options, const Operands&... operands) {
    guarded([&] {
      if (plan.state_ == nullptr) {
        plan.state_ = std::make_unique<State>();
      }
      State& state = *plan.state_;
      state.ready = false;
      state.planned.call.problem.kept = !state.one_call;
      state.planned.call.describe(operands..., options);
      state.defaults = dispatch::defaults_of(options);
      state.planned.prepare(options.execution);
      state.ready = true;
    });
  }
};

Plan::Plan() = default;
Plan::Plan(Plan&& other) noexcept = default;
Plan& Plan::operator=(Plan&& other) noexcept = default;
Plan::~Plan() = default;

Plan::Plan(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options) {
  replan(q, k, v, options);
}

Plan::Plan(const Tensor& q, const KeyValues& kv, const RaggedBatch& batch,
           const AttentionOptions& options) {
  replan(q, kv, batch, options);
}

void Plan::replan(const Tensor& q, const Tensor& k, const Tensor& v,
                  const AttentionOptions& options) {
  State::replan(*this, options, q, k, v);
}

void Plan::replan(const Tensor& q, const KeyValues& kv, const RaggedBatch& batch,
                  const AttentionOptions& options) {
  State::replan(*this, options, q, kv, batch);
}

void Plan::run(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out,
               const RunOptions& options) const {
  guarded([&] {
    const State& ready = state();
    ready.planned.run(false, q, {k, v, options.k_scales, options.v_scales}, out,
                      dispatch::with_defaults(options, ready.defaults));
  });
}

void Plan::run(const Tensor& q, const KeyValues& kv, const Tensor& out,
               const RunOptions& options) const {
  guarded([&] {
    require(!options.k_scales.defined() && !options.v_scales.defined(),
            "a ragged batch has its scales in KeyValues, not in the options");
    const State& ready = state();
    ready.planned.run(true, q, kv, out, dispatch::with_defaults(options, ready.defaults));
  });
}

const Plan::State& Plan::state() const {
  require(state_ != nullptr && state_->ready, "the plan is empty");
  return *state_;
}

void Plan::check_status(std::int32_t status) const {
  guarded([&] { plan::check_status(state().planned.call.problem, status); });
}

Backend Plan::backend() const { return state().planned.entry->backend; }

std::size_t Plan::workspace_bytes() const { return state().planned.workspace_bytes(); }

std::string Plan::explain() const {
  return guarded([&] {
    const Planned& planned = state().planned;
    return planned.explain(planned.call.problem, planned.workspace_bytes());
  });
}

Plan detail::OneCall::plan() {
  Plan plan;
  plan.state_ = guarded([] { return std::make_unique<Plan::State>(); });
  plan.state_->one_call = true;
  return plan;
}

void attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out,
               const AttentionOptions& options) {
  guarded([&] {
    dispatch::RecentPlans<Planned>::call(
        options.execution, [&](Call& call) { call.describe(q, k, v, options); },
        [&](const Planned& planned) {
          planned.run(false, q, {k, v, options.k_scales, options.v_scales}, out,
                      dispatch::defaults_of(options));
        });
  });
}

void attention(const Tensor& q, const KeyValues& kv, const Tensor& out, const RaggedBatch& batch,
               const AttentionOptions& options) {
  guarded([&] {
    dispatch::RecentPlans<Planned>::call(
        options.execution, [&](Call& call) { call.describe(q, kv, batch, options); },
        [&](const Planned& planned) {
          planned.run(true, q, kv, out, dispatch::defaults_of(options));
        });
  });
}

}  // namespace flexattn
