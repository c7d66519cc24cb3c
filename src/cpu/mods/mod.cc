#include "cpu/mods/mod.h"

#include <algorithm>
#include <bit>

#include "core/check.h"
#include "expr/evaluate.h"
#include "expr/operations.h"
#include "expr/scalar_ops.h"
#include "plan/work.h"

namespace flexattn::cpu {

namespace {

bool is_spread(const Step& step) { return step.kind == Step::Kind::spread; }

// Null if the step has a vector form.
const char* reason_for_scalar_code(const expr::Graph& graph, std::span<const Step> steps,
                                   std::span<const expr::Range> ranges, const Step& step) {
  const expr::Node& node = graph.nodes[step.node];
  if (step.kind != Step::Kind::node || step.phase != Phase::element ||
      !expr::is_operation(node.op)) {
    return nullptr;
  }
  const Phase first = steps[step.in[0]].phase;
  const Phase last = steps[step.in[step.inputs - 1]].phase;
  if (node.op == expr::Op::dot) {
    const bool apart = std::min(first, last) == Phase::query && std::max(first, last) == Phase::key;
    return apart ? nullptr : "unless one row depends on the query alone, and one on the key";
  }
  if (expr::divides_integers(node.op, node.type)) {
    const bool narrow = ranges[node.args[0]].fits_int32() && ranges[node.args[1]].fits_int32();
    return narrow || last == Phase::uniform ? nullptr
                                            : "on integers past 32 bits, if the divisor varies";
  }
  if (step.loop != nullptr) {
    return nullptr;
  }
  if (node.type == expr::Type::int64) {
    return "on integers";
  }
  if (node.exact && node.type == expr::Type::float32) {
    return "where it decides an index or a comparison, and must be rounded correctly";
  }
  return node.type == expr::Type::float64 ? "on float64" : "on this CPU";
}

}  // namespace

void CompiledMod::compile(const expr::Graph* graph, bool consecutive, bool few,
                          const ModLoops& loops) {
  graph_ = graph;
  for (std::size_t index = 0; index < values_.size(); ++index) {
    values_[index].clear();
    faults_[index].clear();
  }
  if (graph == nullptr) {
    return;
  }
  tables_.clear();
  for (const Captured& captured : graph->captures) {
    tables_.push_back(expr::Table::of(captured.values()));
  }
  const auto compile_for = [&](Layout layout) {
    ModProgram& value = values_[static_cast<std::size_t>(layout)];
    value.compile(*graph, tables_, graph->result, layout, loops);
    const expr::Node& fault = graph->nodes[graph->fault];
    if (layout == Layout::few && std::ranges::none_of(value.steps(), is_spread)) {
      value.clear();
    } else if (fault.op != expr::Op::constant || fault.constant.i != 0) {
      faults_[static_cast<std::size_t>(layout)].compile(*graph, tables_, graph->fault, layout,
                                                        loops);
    }
  };
  compile_for(Layout::scattered);
  if (consecutive) {
    compile_for(Layout::consecutive);
  }
  // One loop for each pair leaves nothing to gain.
  if (few && std::ranges::count(values_[0].steps(), Phase::element, &Step::phase) > 1) {
    compile_for(Layout::few);
  }
}

std::int64_t CompiledMod::scratch_bytes() const {
  return std::max(
      std::ranges::max_element(values_, {}, &ModProgram::scratch_bytes)->scratch_bytes(),
      std::ranges::max_element(faults_, {}, &ModProgram::scratch_bytes)->scratch_bytes());
}

const ModProgram& CompiledMod::usual_program() const {
  return value(index_of(Layout::consecutive) != 0 ? Layout::consecutive : Layout::few);
}

std::int64_t CompiledMod::element_steps() const {
  return std::ranges::count_if(usual_program().steps(), [](const Step& step) {
    return step.phase == Phase::element && step.kind != Step::Kind::raw_score;
  });
}

std::string CompiledMod::explain_slow_steps(std::string_view name, const expr::Box& box) const {
  std::vector<expr::Range> ranges(graph_->nodes.size());
  expr::analyze(*graph_, tables_, box, 0, ranges);
  std::string text;
  for (const Step& step : usual_program().steps()) {
    if (const char* reason =
            reason_for_scalar_code(*graph_, usual_program().steps(), ranges, step)) {
      text += concat("slow step in the ", name, ": ",
                     expr::operation(graph_->nodes[step.node].op).form.name,
                     " runs in scalar code for each pair ", reason, "\n");
    }
  }
  return text;
}

BoundMod::BoundMod(const CompiledMod& compiled, const ModInputs& inputs, const expr::Box& box,
                   std::int64_t scan_limit, std::span<expr::Range> ranges)
    : compiled_(&compiled), inputs_(inputs) {
  expr::analyze(*inputs.graph, inputs.tables, box, scan_limit, ranges);
  inputs_.ranges = ranges;
  may_fault_ = !ranges[inputs.graph->fault].never();
}

// Layouts may round differently, so a row's does not depend on how its request's rows are cut.
Layout BoundMod::layout_of(const Panel& panel) const {
  if (panel.consecutive) {
    return Layout::consecutive;
  }
  const std::int32_t b = panel.queries[0].request;
  const plan::Request& request = inputs_.problem->requests[b];
  const bool few = !plan::has_many_queries(request) && !request.placed && !panel.keys.defined() &&
                   panel.queries[panel.rows - 1].request == b;
  return few ? Layout::few : Layout::scattered;
}

void BoundMod::check_faults(const ModTile& tile, const std::uint64_t* used,
                            std::byte* scratch) const {
  if (!may_fault_) {
    return;
  }
  std::array<std::uint64_t, kTileKeys> faults;
  ModRunner(compiled_->fault(layout_of(tile.panel)), inputs_, tile, scratch).to_bits(faults.data());
  for (int key = 0; key < tile.keys.size(); ++key) {
    const std::uint64_t found = faults[key] & (used != nullptr ? used[key] : all_rows(tile.panel));
    if (found == 0) {
      continue;
    }
    const int row = std::countr_zero(found);
    const Query& query = tile.panel.queries[row];
    float score = 0;
    if (tile.scores.data != nullptr) {
      score =
          tile.keys_are_lanes ? tile.scores.at<float>(row, key) : tile.scores.at<float>(key, row);
    }
    const plan::Problem& problem = *inputs_.problem;
    expr::throw_fault(*inputs_.graph, inputs_.tables,
                      {query.request, query.head + problem.head_offset, query.position,
                       problem.key_position(problem.requests[query.request],
                                            tile.panel.keys.real(tile.keys.begin + key))},
                      score * inputs_.scale);
  }
}

void BoundMod::apply_mask(const ModTile& tile, std::uint64_t* used, std::byte* scratch) const {
  check_faults(tile, used, scratch);
  std::array<std::uint64_t, kTileKeys> shown;
  ModRunner(compiled_->value(layout_of(tile.panel)), inputs_, tile, scratch).to_bits(shown.data());
  for (int key = 0; key < tile.keys.size(); ++key) {
    used[key] &= shown[key];
  }
}

Strided BoundMod::as_bias(const ModTile& tile, std::byte* scratch) const {
  if (!defined() || may_fault_ || !compiled_->value(layout_of(tile.panel)).adds_bias()) {
    return {};
  }
  return ModRunner(compiled_->value(layout_of(tile.panel)), inputs_, tile, scratch).bias();
}

void BoundMod::apply_score(const ModTile& tile, const std::uint64_t* used,
                           std::byte* scratch) const {
  check_faults(tile, used, scratch);
  ModRunner(compiled_->value(layout_of(tile.panel)), inputs_, tile, scratch).rewrite_scores();
}

}  // namespace flexattn::cpu
