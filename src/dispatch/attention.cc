#include "flexattn/attention.h"

#include <cstdio>

#include "core/check.h"
#include "dispatch/dispatcher.h"
#include "dispatch/one_call.h"
#include "dispatch/workspace.h"
#include "plan/cached_step.h"
#include "plan/dense.h"
#include "plan/ragged.h"
#include "plan/status.h"

namespace flexattn {

struct Plan::State {
  bool ready = false;
  bool one_call = false;
  plan::Problem problem;
  plan::Sizes sizes;
  plan::CachedStep step;  // For paged keys.
  RunOptions defaults;
  Backend wanted = Backend::automatic;
  const plan::BackendEntry* entry = nullptr;
  std::unique_ptr<plan::Executor> executor;

  struct Scratch {
    std::span<expr::Table> tables;
    std::byte* backend;
  };

  bool on_host() const { return problem.device.type == DeviceType::cpu; }

  // Host memory. A GPU's executor has its workspace apart.
  Scratch carve(Arena& arena) const {
    const expr::Graph* graph = problem.score_graph();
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

  // `describe` checks the call and fills in the problem.
  template <class Describe>
  static void replan(Plan& plan, const AttentionOptions& options, const Describe& describe) {
    guarded([&] {
      if (plan.state_ == nullptr) {
        plan.state_ = std::make_unique<State>();
      }
      State& state = *plan.state_;
      state.ready = false;
      state.problem.kept = !state.one_call;
      state.sizes = describe(state.problem);
      state.prepare(options);
      state.ready = true;
      if (dispatch::verbose()) {
        static_cast<void>(std::fputs(plan.explain().c_str(), stderr));
      }
    });
  }

  void prepare(const AttentionOptions& options) {
    defaults = {.scale = options.scale,
                .sinks = options.sinks,
                .lse = options.lse,
                .max_scores = options.max_scores,
                .status = options.status,
                .stream = options.execution.stream};
    wanted = options.execution.backend;
    const plan::BackendEntry& chosen = dispatch::choose_backend(problem, wanted);
    if (&chosen != entry) {
      executor = chosen.make_executor();
      entry = &chosen;
    }
    executor->prepare(problem, options.execution);
  }

  void run(bool ragged, const Tensor& q, const KeyValues& kv, const Tensor& out,
           RunOptions options) const {
    require(ragged == problem.ragged, "the plan is for ",
            problem.ragged ? "a ragged batch" : "dense tensors",
            ", and must be run in the same form");
    options.scale = options.scale ? options.scale : defaults.scale;
    options.stream = options.stream ? options.stream : defaults.stream;
    for (Tensor RunOptions::* field :
         {&RunOptions::sinks, &RunOptions::lse, &RunOptions::max_scores, &RunOptions::status}) {
      if (!(options.*field).defined()) {
        options.*field = defaults.*field;
      }
    }
    const std::span<std::byte> given = options.workspace;
    require(on_host() || given.data() == nullptr || given.size() >= executor->workspace_bytes(),
            "the workspace has ", given.size(), " bytes, but the plan needs ",
            executor->workspace_bytes());
    const dispatch::Workspace workspace(on_host() ? given : std::span<std::byte>(),
                                        scratch_bytes());
    Arena arena(workspace.data());
    const Scratch scratch = carve(arena);
    plan::Arguments arguments =
        plan::bind(problem, sizes, q, kv, out, options, scratch.tables, dispatch::normalized);
    std::optional<cache::LayerAccess> pages;
    if (problem.ragged && problem.page_size > 0) {
      step.start_run(pages.emplace(kv), problem);
      arguments.k_offsets = pages->offsets_of(kv.k);
      arguments.v_offsets = pages->offsets_of(kv.v);
    } else {
      cache::check_not_centered({"k", kv.k});
      cache::check_not_centered({"v", kv.v});
    }
    executor->run(arguments, on_host() ? scratch.backend : given.data());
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
  State::replan(*this, options, [&](plan::Problem& problem) {
    return plan::describe_dense(dispatch::normalized(q), dispatch::normalized(k),
                                dispatch::normalized(v), options, problem);
  });
}

void Plan::replan(const Tensor& q, const KeyValues& kv, const RaggedBatch& batch,
                  const AttentionOptions& options) {
  State::replan(*this, options, [&](plan::Problem& problem) {
    const cache::LayerAccess pages(batch.page_table.defined() ? kv : KeyValues());
    const std::uint64_t step = pages.step(batch);
    const plan::Sizes sizes = plan::describe_ragged(
        dispatch::normalized(q), {dispatch::normalized(kv.k), dispatch::normalized(kv.v)}, batch,
        options, problem);
    state_->step = {step, pages, problem};
    return sizes;
  });
}

void Plan::run(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out,
               const RunOptions& options) const {
  guarded(
      [&] { planned().run(false, q, {k, v, options.k_scales, options.v_scales}, out, options); });
}

void Plan::run(const Tensor& q, const KeyValues& kv, const Tensor& out,
               const RunOptions& options) const {
  guarded([&] {
    require(!options.k_scales.defined() && !options.v_scales.defined(),
            "a ragged batch has its scales in KeyValues, not in the options");
    planned().run(true, q, kv, out, options);
  });
}

const Plan::State& Plan::planned() const {
  require(state_ != nullptr && state_->ready, "the plan is empty");
  return *state_;
}

void Plan::check_status(std::int32_t status) const {
  guarded([&] { plan::check_status(planned().problem, status); });
}

Backend Plan::backend() const { return planned().entry->backend; }

std::size_t Plan::workspace_bytes() const {
  const State& state = planned();
  return state.on_host() ? dispatch::Workspace::padded(state.scratch_bytes())
                         : state.executor->workspace_bytes();
}

std::string Plan::explain() const {
  return guarded([&] {
    const State& state = planned();
    return concat("problem: ", state.problem, "\n",
                  dispatch::explain_choice(state.problem, state.wanted), state.executor->explain(),
                  "workspace: ", workspace_bytes(), " bytes\n");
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
  Plan plan = detail::OneCall::plan();
  plan.replan(q, k, v, options);
  plan.run(q, k, v, out, {.k_scales = options.k_scales, .v_scales = options.v_scales});
}

void attention(const Tensor& q, const KeyValues& kv, const Tensor& out, const RaggedBatch& batch,
               const AttentionOptions& options) {
  Plan plan = detail::OneCall::plan();
  plan.replan(q, kv, batch, options);
  plan.run(q, kv, out);
}

}  // namespace flexattn
