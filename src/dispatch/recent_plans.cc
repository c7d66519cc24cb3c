#include "dispatch/recent_plans.h"

#include <tuple>

#include "core/threads.h"

namespace flexattn::dispatch {
namespace {

using detail::Access;

constinit thread_local std::uint64_t era = 1;

bool same_nodes(const expr::Graph& a, const expr::Graph& b) {
  return a.result == b.result && a.fault == b.fault &&
         std::ranges::equal(a.nodes, b.nodes, expr::same_node);
}

}  // namespace

void forget_recent_plans() { ++era; }

PlanIdentity::Mod::Mod(const std::shared_ptr<const expr::Graph>& graph)
    : defined_(graph != nullptr),
      graph_(graph),
      kept_(defined_ && graph->captures.empty() ? graph : nullptr) {}

bool PlanIdentity::Mod::matches(const expr::Graph* graph) const {
  if (graph == nullptr || !defined_) {
    return graph == nullptr && !defined_;
  }
  return graph_.lock().get() == graph ||
         (kept_ != nullptr && graph->captures.empty() && same_nodes(*kept_, *graph));
}

PlanIdentity::PlanIdentity(const plan::Problem& problem, const Execution& execution)
    : execution_(execution),
      score_(Access::graph(problem.score_mod)),
      mask_(Access::graph(problem.mask_mod)),
      has_blocks_(problem.blocks() != nullptr),
      blocks_(Access::data(problem.block_mask)),
      blocks_edition_(has_blocks_ ? problem.blocks()->edition : 0) {
  // What a bare mask mod lists depends on its tables' values.
  const expr::Graph* mask = problem.mask_graph();
  era_ = has_blocks_ || mask == nullptr || mask->captures.empty() ? era : 0;
  execution_.threads = thread_count(execution);
}

bool PlanIdentity::adopt(const plan::Problem& planned, plan::Problem& fresh,
                         const Execution& execution) const {
  const auto choices = [](const Execution& given) {
    return std::tie(given.pool, given.backend, given.max_isa, given.gemm);
  };
  const bool same =
      era_ == era && choices(execution) == choices(execution_) && planned.has_shape_of(fresh) &&
      (!planned.placement.nodes.spreads() || planned.pages == fresh.pages) &&
      has_blocks_ == (fresh.blocks() != nullptr) && blocks_.lock().get() == fresh.blocks() &&
      (!has_blocks_ || blocks_edition_ == fresh.blocks()->edition) &&
      score_.matches(fresh.score_graph()) && mask_.matches(fresh.mask_graph()) &&
      thread_count(execution) == execution_.threads;
  if (same) {
    Access::graph(fresh.score_mod) = score_.graph();
    Access::graph(fresh.mask_mod) = mask_.graph();
  }
  return same;
}

void drop_mods(plan::Problem& problem) {
  problem.score_mod = {};
  problem.mask_mod = {};
  problem.block_mask = {};
  problem.mask_snapshot = {};
}

}  // namespace flexattn::dispatch
