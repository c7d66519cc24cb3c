#include "cpu/mods/mod.h"

#include <algorithm>
#include <bit>

#include "expr/evaluate.h"

namespace flexattn::cpu {

void CompiledMod::compile(const expr::Graph* graph, bool consecutive, const ModLoops& loops) {
  graph_ = graph;
  for (const bool layout : {false, true}) {
    values_[layout].clear();
    faults_[layout].clear();
  }
  if (graph == nullptr) {
    return;
  }
  tables_.clear();
  for (const Captured& captured : graph->captures) {
    tables_.push_back(expr::Table::of(captured.values()));
  }
  const expr::Node& fault = graph->nodes[graph->fault];
  for (int layout = 0; layout <= static_cast<int>(consecutive); ++layout) {
    values_[layout].compile(*graph, tables_, graph->result, layout != 0, loops);
    if (fault.op != expr::Op::constant || fault.constant.i != 0) {
      faults_[layout].compile(*graph, tables_, graph->fault, layout != 0, loops);
    }
  }
}

std::int64_t CompiledMod::scratch_bytes() const {
  return std::max({values_[0].scratch_bytes(), values_[1].scratch_bytes(),
                   faults_[0].scratch_bytes(), faults_[1].scratch_bytes()});
}

std::int64_t CompiledMod::element_steps() const {
  return std::ranges::count_if(values_[!values_[1].steps().empty()].steps(), [](const Step& step) {
    return step.phase == Phase::element && step.kind != Step::Kind::raw_score;
  });
}

BoundMod::BoundMod(const CompiledMod& compiled, const ModInputs& inputs, const expr::Box& box,
                   std::int64_t scan_limit, std::span<expr::Range> ranges)
    : compiled_(&compiled), inputs_(inputs) {
  expr::analyze(*inputs.graph, inputs.tables, box, scan_limit, ranges);
  inputs_.ranges = ranges;
  may_fault_ = !ranges[inputs.graph->fault].never();
}

void BoundMod::check_faults(const ModTile& tile, const std::uint64_t* used,
                            std::byte* scratch) const {
  if (!may_fault_) {
    return;
  }
  std::array<std::uint64_t, kTileKeys> faults;
  ModRunner(compiled_->fault(tile.panel), inputs_, tile, scratch).to_bits(faults.data());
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
  ModRunner(compiled_->value(tile.panel), inputs_, tile, scratch).to_bits(shown.data());
  for (int key = 0; key < tile.keys.size(); ++key) {
    used[key] &= shown[key];
  }
}

Strided BoundMod::as_bias(const ModTile& tile, std::byte* scratch) const {
  if (!defined() || may_fault_ || !compiled_->value(tile.panel).adds_bias()) {
    return {};
  }
  return ModRunner(compiled_->value(tile.panel), inputs_, tile, scratch).bias();
}

void BoundMod::apply_score(const ModTile& tile, const std::uint64_t* used,
                           std::byte* scratch) const {
  check_faults(tile, used, scratch);
  ModRunner(compiled_->value(tile.panel), inputs_, tile, scratch).rewrite_scores();
}

}  // namespace flexattn::cpu
