#include "plan/status.h"

#include "core/check.h"

namespace flexattn::plan {

FaultMessages fault_messages(const Problem& problem) {
  FaultMessages messages;
  for (const ModKind kind : {ModKind::score, ModKind::mask}) {
    const bool scores = kind == ModKind::score;
    const expr::Graph* graph = scores ? problem.score_graph() : problem.mask_graph();
    const char* mod = scores ? "the score mod" : "the mask mod";
    if (graph == nullptr) {
      continue;
    }
    messages[zero_divisor_status(kind)] =
        concat(mod, " divides an integer by zero, or raises one to a negative power");
    for (std::int32_t table = 0; table < std::ssize(graph->captures); ++table) {
      messages[table_status(kind, table)] =
          concat(mod, " reads table '", graph->names[table], "' of sizes ",
                 graph->captures[table].values().sizes(), " out of range");
    }
  }
  return messages;
}

void check_status(const Problem& problem, std::int32_t status) {
  if (status == 0) {
    return;
  }
  const FaultMessages messages = fault_messages(problem);
  if (const auto found = messages.find(status); found != messages.end()) {
    fail(ErrorCode::mod_fault, found->second);
  }
  fail(ErrorCode::invalid_argument, status, " is no status that a run of this plan gives");
}

}  // namespace flexattn::plan
