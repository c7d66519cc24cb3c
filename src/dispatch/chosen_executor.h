#pragma once

#include <cstdio>
#include <memory>
#include <string>

#include "core/check.h"
#include "dispatch/dispatcher.h"
#include "plan/backend.h"

namespace flexattn::dispatch {

// The backend that took a problem, and its executor, which `kMake` makes.
template <auto kMake>
struct ChosenExecutor {
  Backend wanted = Backend::automatic;
  const plan::BackendEntry* entry = nullptr;
  decltype((entry->*kMake)()) executor;

  // Keeps the executor, and its memory, if the backend stays the same.
  void choose(const plan::Problem& problem, const Execution& execution) {
    wanted = execution.backend;
    const plan::BackendEntry& chosen = choose_backend(problem, wanted);
    if (&chosen != entry) {
      executor = (chosen.*kMake)();
      entry = &chosen;
    }
  }

  // For RecentPlans: a GPU's executor holds device memory.
  bool forget_unless_cpu() {
    if (entry == nullptr || entry->backend != Backend::cpu) {
      entry = nullptr;
      executor = nullptr;
    }
    return entry == nullptr;
  }

  std::string explain(const plan::Problem& problem, std::size_t workspace_bytes) const {
    return concat("problem: ", problem, "\n", explain_choice(problem, wanted), executor->explain(),
                  "workspace: ", workspace_bytes, " bytes\n");
  }

  void explain_if_verbose(const plan::Problem& problem, std::size_t workspace_bytes) const {
    if (verbose()) {
      static_cast<void>(std::fputs(explain(problem, workspace_bytes).c_str(), stderr));
    }
  }
};

inline void check_form(const plan::Problem& problem, bool ragged) {
  require(ragged == problem.ragged, "the plan is for ",
          problem.ragged ? "a ragged batch" : "dense tensors",
          ", and must be run in the same form");
}

}  // namespace flexattn::dispatch
