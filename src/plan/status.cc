#include "plan/status.h"

#include "core/check.h"

namespace flexattn::plan {

void check_status(const Problem& problem, std::int32_t status) {
  if (status == 0) {
    return;
  }
  for (const ModKind kind : {ModKind::score, ModKind::mask}) {
    const bool scores = kind == ModKind::score;
    const expr::Graph* graph = scores ? problem.score_graph() : problem.mask_graph();
    const char* mod = scores ? "the score mod" : "the mask mod";
    if (graph == nullptr) {
      continue;
    }
    if (status == zero_divisor_status(kind)) {
      fail(ErrorCode::mod_fault, mod, " divides an integer by zero");
    }
    for (std::int32_t table = 0; table < std::ssize(graph->captures); ++table) {
      if (status == table_status(kind, table)) {
        fail(ErrorCode::mod_fault, mod, " reads table '", graph->names[table], "' of sizes ",
             graph->captures[table].values().sizes(), " out of range");
      }
    }
  }
  fail(ErrorCode::invalid_argument, status, " is no status that a run of this plan gives");
}

}  // namespace flexattn::plan
