#pragma once

// Each thread keeps the plans of its last few calls, so that a repeated one is only checked. They
// keep no table, block mask or tensor of the caller's alive.

#include <algorithm>
#include <array>
#include <memory>
#include <utility>

#include "core/thread_own.h"
#include "flexattn/execution.h"
#include "plan/problem.h"

namespace flexattn::dispatch {

// Makes the calling thread plan each call once more.
void forget_recent_plans();

// What a plan for the CPU depends on beside its problem's shape.
class PlanIdentity {
 public:
  // It matches nothing.
  PlanIdentity() = default;
  PlanIdentity(const plan::Problem& problem, const Execution& execution);

  bool may_match() const { return era_ != 0; }
  // Whether the plan for `planned` serves `fresh`. If so, that gets the very mods of the plan.
  bool adopt(const plan::Problem& planned, plan::Problem& fresh, const Execution& execution) const;

 private:
  // A mod with tables is known by its address. One without is kept, and equals any of its text.
  class Mod {
   public:
    Mod() = default;
    explicit Mod(const std::shared_ptr<const expr::Graph>& graph);

    bool matches(const expr::Graph* graph) const;
    std::shared_ptr<const expr::Graph> graph() const { return graph_.lock(); }

   private:
    bool defined_ = false;
    std::weak_ptr<const expr::Graph> graph_;
    std::shared_ptr<const expr::Graph> kept_;
  };

  std::uint64_t era_ = 0;
  Execution execution_;
  Mod score_;
  Mod mask_;
  bool has_blocks_ = false;
  std::weak_ptr<const void> blocks_;
  std::uint64_t blocks_edition_ = 0;
};

// Lets go of all that is the caller's.
void drop_mods(plan::Problem& problem);

// A State has
//   `call`, with a `problem`, and `serves(other)`, which compares the rest;
//   `prepare(execution)`, which plans `call`;
//   `forget_unless_cpu()`, which drops another backend's executor and returns whether it did.
template <class State>
class RecentPlans {
 public:
  // `describe(call)` checks the call and fills it in. `run(state)` runs it.
  template <class Describe, class Run>
  static void call(const Execution& execution, const Describe& describe, const Run& run) {
    // They leave the thread while in use, since a caller's pool may start another call on it.
    auto* const home = thread_own<std::unique_ptr<RecentPlans>>();
    const auto give_back = [home](RecentPlans* plans) {
      std::unique_ptr<RecentPlans> owned(plans);
      plans->end_call();
      if (home != nullptr) {
        *home = std::move(owned);
      }
    };
    const std::unique_ptr<RecentPlans, decltype(give_back)> plans(
        home != nullptr && *home != nullptr ? home->release() : new RecentPlans, give_back);
    describe(plans->fresh_);
    run(plans->plan(execution));
  }

 private:
  struct Entry {
    State state;
    PlanIdentity identity;
  };

  const State& plan(const Execution& execution) {
    const auto serves = [&](const std::unique_ptr<Entry>& entry) {
      return entry != nullptr && entry->state.call.serves(fresh_) &&
             entry->identity.adopt(entry->state.call.problem, fresh_.problem, execution);
    };
    auto found = std::ranges::find_if(entries_, serves);
    const bool known = found != entries_.end();
    found -= known ? 0 : 1;
    if (*found == nullptr) {
      *found = std::make_unique<Entry>();
    }
    std::rotate(entries_.begin(), found, found + 1);
    Entry& entry = *entries_.front();
    std::swap(entry.state.call, fresh_);
    if (!known) {
      entry.identity = {};
      entry.state.prepare(execution);
      entry.identity = {entry.state.call.problem, execution};
    }
    return entry.state;
  }

  void end_call() {
    drop_mods(fresh_.problem);
    if (Entry* const entry = entries_.front().get()) {
      if (entry->state.forget_unless_cpu()) {
        entry->identity = {};
      }
      drop_mods(entry->state.call.problem);
      if (!entry->identity.may_match()) {
        std::rotate(entries_.begin(), entries_.begin() + 1, entries_.end());
      }
    }
  }

  decltype(State::call) fresh_;
  std::array<std::unique_ptr<Entry>, 4> entries_;  // The latest comes first.
};

}  // namespace flexattn::dispatch
