#pragma once

// Takes gradients back through a score mod: to the scores, and to the tables that it reads.

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "cpu/mods/mod.h"
#include "cpu/mods/table_gradients.h"
#include "expr/differentiate.h"

namespace flexattn::cpu {

// The derivatives' programs. They depend on the graph alone, never on the tables' values.
class CompiledBackward {
 public:
  // `learned` lists the captures whose gradients the derivative has. It must outlive this.
  CompiledBackward(const expr::Derivative& derivative, std::span<const std::int32_t> learned,
                   const ModLoops& loops);

  const expr::Graph& graph() const { return graph_; }
  // Whether `apply` has anything to do, as it has not for a fixed bias.
  bool active() const { return !slope_.one || !terms_.empty(); }
  bool reads_scores() const { return reads_scores_; }
  // Of all learned tables together.
  std::int64_t entries() const { return entries_; }
  // The most notes that a tile of `rows` queries makes, whose keys come in `segments` pieces.
  std::int64_t notes_per_tile(std::int64_t rows, bool consecutive, std::int64_t segments) const;

 private:
  friend class ModBackward;

  // For panels that are not consecutive, and for those that are.
  struct Programs {
    std::array<ModProgram, 2> layouts;
    bool one = false;
    bool reads_score = false;
  };
  struct Term {
    expr::TableTerm source;
    Programs entry;
    Programs factor;
    Programs partner_entry;
    std::int64_t first_entry = 0;  // Of its table.
    std::int64_t width = 1;        // The elements in an entry.
  };

  Programs compile(expr::NodeId root, std::span<const expr::Table> tables, const ModLoops& loops);

  const expr::Graph& graph_;
  std::int64_t entries_ = 0;
  std::int64_t program_bytes_ = 0;
  std::int64_t most_sums_ = 0;
  bool reads_scores_ = false;
  Programs slope_;
  std::vector<Term> terms_;
};

// The same, bound for a run.
class ModBackward {
 public:
  // One thread's memory.
  struct Scratch {
    Scratch(Arena& arena, const CompiledBackward& mod);

    std::byte* programs;
    float* factors;  // A tile.
    std::array<std::int64_t*, 2> entries;
    float* sums;
    float* partners;
  };

  // As for BoundMod. `inputs` are those of the mod itself.
  ModBackward(const CompiledBackward& compiled, const ModInputs& inputs, const expr::Box& box,
              std::int64_t scan_limit, std::span<expr::Range> ranges);

  bool reads_scores() const { return compiled_.reads_scores(); }

  // `tile` holds the raw scores, if they are read. `gradients`, which is laid out as they are,
  // turns from those of the mod's results into those of the scaled scores. Zeros stay zeros.
  void apply(const ModTile& tile, float* gradients, const Scratch& scratch, Notes& notes) const;

 private:
  using Programs = CompiledBackward::Programs;
  using Term = CompiledBackward::Term;

  ModRunner runner(const Programs& programs, const ModTile& tile, const Scratch& scratch) const;
  void multiply(const Programs& factor, const ModTile& tile, const float* gradients,
                float* products, const Scratch& scratch) const;
  void load_partners(const Term& term, const IntegerTile& entries, float* rows) const;
  void note(const Term& term, const ModTile& tile, const float* products, const Scratch& scratch,
            Notes& notes) const;

  const CompiledBackward& compiled_;
  ModInputs inputs_;
};

}  // namespace flexattn::cpu
