#pragma once

// A mask or score mod, compiled for a plan and then bound for a run.

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "core/memory.h"
#include "cpu/mods/program.h"
#include "cpu/mods/runner.h"

namespace flexattn::cpu {

// It depends on the graph alone, never on the tables' values.
class CompiledMod {
 public:
  // `graph` may be null. Beside the scattered layout, it serves those that are set. Reuses its
  // memory.
  void compile(const expr::Graph* graph, bool consecutive, bool few, const ModLoops& loops);

  const expr::Graph* graph() const { return graph_; }
  const ModProgram& value(Layout layout) const { return values_[index_of(layout)]; }
  const ModProgram& fault(Layout layout) const { return faults_[index_of(layout)]; }
  std::int64_t scratch_bytes() const;

  // How many loops run for each query-key pair, in the panels that most rows are in.
  std::int64_t element_steps() const;
  // A line for each of those that has no vector form, for positions in `box`.
  std::string explain_slow_steps(std::string_view name, const expr::Box& box) const;

 private:
  // A layout without programs of its own has the scattered ones.
  std::size_t index_of(Layout layout) const {
    const auto index = static_cast<std::size_t>(layout);
    return values_[index].steps().empty() ? 0 : index;
  }
  const ModProgram& usual_program() const;

  const expr::Graph* graph_ = nullptr;
  std::array<ModProgram, 3> values_;
  std::array<ModProgram, 3> faults_;
  std::vector<expr::Table> tables_;
};

// Room for BoundMod's analysis of a graph, which may be null.
inline std::span<expr::Range> take_ranges(Arena& arena, const expr::Graph* graph) {
  const std::size_t nodes = graph != nullptr ? graph->nodes.size() : 0;
  return {arena.take<expr::Range>(static_cast<std::int64_t>(nodes)), nodes};
}

class BoundMod {
 public:
  BoundMod() = default;
  // Analyses the mod over `box`, the call's positions, into `ranges`. It may read `scan_limit`
  // entries of a table to learn whether they fit 32 bits.
  BoundMod(const CompiledMod& compiled, const ModInputs& inputs, const expr::Box& box,
           std::int64_t scan_limit, std::span<expr::Range> ranges);

  bool defined() const { return compiled_ != nullptr; }

  // In both, used[key] has the queries for which the mod's value counts, from the first of the
  // tile's keys on; null means all. A fault at one of those throws.

  // Leaves in `used` the queries that the mask shows the key to.
  void apply_mask(const ModTile& tile, std::uint64_t* used, std::byte* scratch) const;
  void apply_score(const ModTile& tile, const std::uint64_t* used, std::byte* scratch) const;

  // If the score mod does no more than add it to the scaled score: a bias with a lane for each
  // query. Otherwise nothing.
  Strided as_bias(const ModTile& tile, std::byte* scratch) const;

 private:
  Layout layout_of(const Panel& panel) const;
  void check_faults(const ModTile& tile, const std::uint64_t* used, std::byte* scratch) const;

  const CompiledMod* compiled_ = nullptr;
  ModInputs inputs_;
  bool may_fault_ = false;
};

}  // namespace flexattn::cpu
