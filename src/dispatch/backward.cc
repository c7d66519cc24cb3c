#include "flexattn/gradients.h"

#include "core/check.h"
#include "core/threads.h"
#include "dispatch/chosen_executor.h"
#include "dispatch/recent_plans.h"
#include "dispatch/run_options.h"
#include "dispatch/workspace.h"
#include "plan/backward.h"
#include "plan/dense.h"
#include "plan/ragged.h"

namespace flexattn {
namespace {

using dispatch::normalized;

// The scratch memory grows with the keys. A call that needs more than this is long enough to hide
// its page faults, so its thread does not keep it.
constexpr std::size_t kKeptBytes = std::size_t{64} << 20;
constexpr std::size_t kKeptBytesPerThread = std::size_t{8} << 20;

// A call after its checks.
struct Call {
  plan::Problem problem;
  plan::Sizes sizes;
  plan::BackwardGoal goal;

  void describe(const Tensor& q, const Tensor& k, const Tensor& v, const Gradients& gradients,
                const AttentionOptions& options) {
    sizes = plan::describe_dense(normalized(q), normalized(k), normalized(v), options, problem);
    plan::describe_backward(problem, sizes, gradients, goal);
  }

  void describe(const Tensor& q, const KeyValues& kv, const RaggedBatch& batch,
                const Gradients& gradients, const AttentionOptions& options) {
    sizes = plan::describe_ragged(normalized(q), {normalized(kv.k), normalized(kv.v)}, batch,
                                  options, problem);
    plan::describe_backward(problem, sizes, gradients, goal);
  }

  bool serves(const Call& other) const { return goal == other.goal; }
};

struct Planned : dispatch::ChosenExecutor<&plan::BackendEntry::make_backward> {
  Call call;
  plan::ModGradients mod;
  std::size_t most_kept = 0;

  bool on_host() const { return call.problem.device.type == DeviceType::cpu; }

  std::size_t scratch_bytes() const {
    Arena arena;
    const plan::BackwardViews counted(arena, call.problem);
    return arena.used() + executor->workspace_bytes();
  }

  std::size_t workspace_bytes() const {
    return on_host() ? dispatch::Workspace::padded(scratch_bytes()) : 0;
  }

  void prepare(const Execution& execution) {
    choose(call.problem, execution);
    most_kept = kKeptBytes + kKeptBytesPerThread * thread_count(execution);
    mod = {call.problem, call.goal};
    executor->prepare(call.problem, call.goal, mod.derivative, execution);
    explain_if_verbose(call.problem, workspace_bytes());
  }

  void run(bool ragged, const plan::BackwardOperands& operands) const {
    dispatch::check_form(call.problem, ragged);
    const dispatch::Workspace workspace(
        on_host() ? operands.options.workspace : std::span<std::byte>(), scratch_bytes(),
        most_kept);
    Arena arena(workspace.data());
    const plan::BackwardViews views(arena, call.problem);
    executor->run(
        plan::bind_backward(call.problem, call.sizes, call.goal, mod, operands, views, normalized),
        arena.take<std::byte>(0));
  }
};

}  // namespace

struct BackwardPlan::State {
  Planned planned;
  bool ready = false;
  RunOptions defaults;

  template <class... Operands>
  static void replan(BackwardPlan& plan, const AttentionOptions& options,
                     const Operands&... operands) {
    guarded([&] {
      if (plan.state_ == nullptr) {
        plan.state_ = std::make_unique<State>();
      }
      State& state = *plan.state_;
      state.ready = false;
      state.planned.call.problem.kept = true;
      state.planned.call.describe(operands..., options);
      state.defaults = dispatch::defaults_of(options);
      state.planned.prepare(options.execution);
      state.ready = true;
    });
  }
};

BackwardPlan::BackwardPlan() = default;
BackwardPlan::BackwardPlan(BackwardPlan&& other) noexcept = default;
BackwardPlan& BackwardPlan::operator=(BackwardPlan&& other) noexcept = default;
BackwardPlan::~BackwardPlan() = default;

BackwardPlan::BackwardPlan(const Tensor& q, const Tensor& k, const Tensor& v,
                           const Gradients& gradients, const AttentionOptions& options) {
  replan(q, k, v, gradients, options);
}

BackwardPlan::BackwardPlan(const Tensor& q, const KeyValues& kv, const RaggedBatch& batch,
                           const Gradients& gradients, const AttentionOptions& options) {
  replan(q, kv, batch, gradients, options);
}

void BackwardPlan::replan(const Tensor& q, const Tensor& k, const Tensor& v,
                          const Gradients& gradients, const AttentionOptions& options) {
  State::replan(*this, options, q, k, v, gradients);
}

void BackwardPlan::replan(const Tensor& q, const KeyValues& kv, const RaggedBatch& batch,
                          const Gradients& gradients, const AttentionOptions& options) {
  State::replan(*this, options, q, kv, batch, gradients);
}

void BackwardPlan::run(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out,
                       const Gradients& gradients, const RunOptions& options) const {
  guarded([&] {
    const State& ready = state();
    ready.planned.run(
        false, {q, {k, v}, out, gradients, dispatch::with_defaults(options, ready.defaults)});
  });
}

void BackwardPlan::run(const Tensor& q, const KeyValues& kv, const Tensor& out,
                       const Gradients& gradients, const RunOptions& options) const {
  guarded([&] {
    const State& ready = state();
    ready.planned.run(true,
                      {q, kv, out, gradients, dispatch::with_defaults(options, ready.defaults)});
  });
}

const BackwardPlan::State& BackwardPlan::state() const {
  require(state_ != nullptr && state_->ready, "the plan is empty");
  return *state_;
}

Backend BackwardPlan::backend() const { return state().planned.entry->backend; }

std::size_t BackwardPlan::workspace_bytes() const { return state().planned.workspace_bytes(); }

std::string BackwardPlan::explain() const {
  return guarded([&] {
    const Planned& planned = state().planned;
    return planned.explain(planned.call.problem, planned.workspace_bytes());
  });
}

void attention_backward(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out,
                        const Gradients& gradients, const AttentionOptions& options) {
  guarded([&] {
    dispatch::RecentPlans<Planned>::call(
        options.execution, [&](Call& call) { call.describe(q, k, v, gradients, options); },
        [&](const Planned& planned) {
          planned.run(false, {q, {k, v}, out, gradients, dispatch::defaults_of(options)});
        });
  });
}

void attention_backward(const Tensor& q, const KeyValues& kv, const Tensor& out,
                        const RaggedBatch& batch, const Gradients& gradients,
                        const AttentionOptions& options) {
  guarded([&] {
    dispatch::RecentPlans<Planned>::call(
        options.execution, [&](Call& call) { call.describe(q, kv, batch, gradients, options); },
        [&](const Planned& planned) {
          planned.run(true, {q, kv, out, gradients, dispatch::defaults_of(options)});
        });
  });
}

}  // namespace flexattn
