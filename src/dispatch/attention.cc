#include "flexattn/attention.h"

#include <cstdio>

#include "core/check.h"
#include "dispatch/dispatcher.h"
#include "dispatch/workspace.h"
#include "plan/dense.h"

namespace flexattn {

struct Plan::State {
  bool ready = false;
  plan::Problem problem;
  plan::DenseSizes sizes;
  RunOptions defaults;
  Backend wanted = Backend::automatic;
  const plan::BackendEntry* entry = nullptr;
  std::unique_ptr<plan::Executor> executor;

  struct Scratch {
    std::span<expr::Table> tables;
    std::byte* backend;
  };

  Scratch carve(Arena& arena) const {
    const expr::Graph* graph = problem.score_graph();
    const std::size_t tables = graph != nullptr ? graph->captures.size() : 0;
    return {{arena.take<expr::Table>(static_cast<std::int64_t>(tables)), tables},
            arena.take<std::byte>(static_cast<std::int64_t>(executor->workspace_bytes()))};
  }

  std::size_t scratch_bytes() const {
    Arena arena;
    carve(arena);
    return arena.used();
  }

  RunOptions with_defaults(RunOptions options) const {
    options.scale = options.scale ? options.scale : defaults.scale;
    for (Tensor RunOptions::* field :
         {&RunOptions::sinks, &RunOptions::lse, &RunOptions::max_scores}) {
      if (!(options.*field).defined()) {
        options.*field = defaults.*field;
      }
    }
    return options;
  }
};

Plan::Plan() = default;
Plan::Plan(Plan&& other) noexcept = default;
Plan& Plan::operator=(Plan&& other) noexcept = default;
Plan::~Plan() = default;

Plan::Plan(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options) {
  replan(q, k, v, options);
}

void Plan::replan(const Tensor& q, const Tensor& k, const Tensor& v,
                  const AttentionOptions& options) {
  guarded([&] {
    if (state_ == nullptr) {
      state_ = std::make_unique<State>();
    }
    State& state = *state_;
    state.ready = false;
    state.sizes = plan::describe_dense(q, k, v, options, state.problem);
    state.defaults = {.scale = options.scale,
                      .sinks = options.sinks,
                      .lse = options.lse,
                      .max_scores = options.max_scores};
    state.wanted = options.execution.backend;
    const plan::BackendEntry& entry = dispatch::choose_backend(state.problem, state.wanted);
    if (&entry != state.entry) {
      state.executor = entry.make_executor();
      state.entry = &entry;
    }
    state.executor->prepare(state.problem, options.execution);
    state.ready = true;
    if (dispatch::verbose()) {
      static_cast<void>(std::fputs(explain().c_str(), stderr));
    }
  });
}

void Plan::run(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out,
               const RunOptions& options) const {
  guarded([&] {
    const State& state = planned();
    const dispatch::Workspace workspace(options.workspace, state.scratch_bytes());
    Arena arena(workspace.data());
    const State::Scratch scratch = state.carve(arena);
    state.executor->run(plan::bind_dense(state.problem, state.sizes, q, k, v, out,
                                         state.with_defaults(options), scratch.tables),
                        scratch.backend);
  });
}

const Plan::State& Plan::planned() const {
  require(state_ != nullptr && state_->ready, "the plan is empty");
  return *state_;
}

Backend Plan::backend() const { return planned().entry->backend; }

std::size_t Plan::workspace_bytes() const {
  return dispatch::Workspace::padded(planned().scratch_bytes());
}

std::string Plan::explain() const {
  return guarded([&] {
    const State& state = planned();
    return concat("problem: ", state.problem, "\n",
                  dispatch::explain_choice(state.problem, state.wanted), state.executor->explain(),
                  "workspace: ", workspace_bytes(), " bytes\n");
  });
}

void attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out,
               const AttentionOptions& options) {
  Plan(q, k, v, options).run(q, k, v, out);
}

}  // namespace flexattn
