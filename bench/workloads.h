#pragma once

// The named workloads.

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "bench/case.h"
#include "flexattn/execution.h"

namespace flexattn::bench {

// Fractions of the ceiling: what a feature must reach when it is new, and once it is tuned.
struct Targets {
  double first = 0;
  std::optional<double> tuned = {};
};

struct Workload {
  std::string name;
  std::string group;
  std::optional<Targets> targets;
  std::string summary;
  std::function<std::unique_ptr<Case>(const Execution&)> make_case;
  bool paged = false;  // It reads a paged cache, which most peers cannot.
  std::vector<Workload> neighbours = {};
  std::string neighbour_of = {};  // Empty unless it is one.
};

// `Kind` is a Case that is made from a `Problem` and an Execution.
template <class Kind, class Problem>
Workload make_workload(std::string name, std::string group, std::optional<Targets> targets,
                       const Problem& problem) {
  return {std::move(name), std::move(group), targets, to_string(problem),
          [problem](const Execution& execution) -> std::unique_ptr<Case> {
            return std::make_unique<Kind>(problem, execution);
          }};
}

// Each name is a workload, a neighbour such as "llama.blhd", a group or "all", which leaves out the
// group "gpu". No names give the quick bf16 set. A workload that is named twice comes once, and
// before any of its neighbours.
std::vector<Workload> select_workloads(std::span<const std::string> names);

// Each workload, followed by all its neighbours. Throws if none has any.
std::vector<Workload> with_neighbours(std::span<const Workload> workloads);

}  // namespace flexattn::bench
