#pragma once

// Runs mod programs on tiles. This is scalar code that calls the vector loops.

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/math.h"
#include "cpu/engines/tiles.h"
#include "cpu/mods/program.h"
#include "expr/table.h"
#include "plan/problem.h"

namespace flexattn::cpu {

// What the tiles of one run share.
struct ModInputs {
  const expr::Graph* graph = nullptr;
  std::span<const expr::Table> tables;
  std::span<const expr::Range> ranges;  // Over the whole call: they say what fits 32 bits.
  const ModLoops* loops = nullptr;
  const plan::Problem* problem = nullptr;
  float scale = 1;
};

// A panel's queries against at most kTileKeys keys.
struct ModTile {
  Panel panel;
  Span keys;
  Strided scores = {};  // From the first of `keys` on. A mask has none.
  // Otherwise queries are the lanes and keys the rows. Never with a consecutive panel.
  bool keys_are_lanes = false;
};

// An integer for each pair of a tile, each stored once for all the pairs that must share it.
struct IntegerTile {
  std::span<const std::int64_t> values = {};
  int first = 0;
  int key_step = 0;
  int query_step = 0;  // 0 or 1.

  int index(int key, int query) const { return first + key * key_step + query * query_step; }
};

class ModRunner {
 public:
  // `scratch` has the program's scratch_bytes(), aligned to a cache line.
  ModRunner(const ModProgram& program, const ModInputs& inputs, const ModTile& tile,
            std::byte* scratch);

  // Runs a float program, which overwrites the tile's scores.
  void rewrite_scores();

  // Runs a program that adds_bias(), but for its last step. A group of keys past the tile's can be
  // read too, as the steps before the bias lie there.
  Strided bias();

  // Runs a boolean program. Gives a word per key with a bit per query, above which is junk.
  void to_bits(std::uint64_t* bits);

  // Runs an integer program on a tile whose lanes are queries. `room` has a place for each pair.
  IntegerTile to_integers(std::int64_t* room);

 private:
  // A step's values as one of its users sees them.
  struct Operand {
    Strided values;
    expr::Type type;
    bool wide;

    expr::Value get(int row, int lane) const;
    void set(int row, int lane, expr::Value value) const;
  };

  void run_strips();
  template <class Body>
  void for_each_chunk(const Body& body);
  int lanes_in(Phase phase) const;
  bool is_double(const Step& step) const;
  // An integer that needs 64 bits, or a row.
  bool is_wide(const Step& step) const;
  Operand operand(const Step& step, Phase user) const;
  void locate(const Step& step, Phase user, Strided& values) const;
  void run(const Step& step, LoopArgs& args);
  void run_on_lanes(const Step& step, const LoopArgs& args, bool narrow) const;
  void run_on_bits(const Step& step, const LoopArgs& args, bool narrow) const;
  bool stays_in_bits(const Step& step) const;
  void copy_bits(const Step& step, std::uint64_t* bits) const;
  template <class T>
  void spread(const Step& step, const LoopArgs& args) const;
  void fill_leaf(const Step& step, const LoopArgs& args) const;
  bool run_on_longs(const Step& step, const LoopArgs& args) const;
  bool read_table(const Step& step, LoopArgs args) const;
  bool read_transposed(const Step& step, const LoopArgs& args) const;
  void find_rows(const Step& step, const LoopArgs& args) const;
  bool dot_as_gemm(const Step& step, const LoopArgs& args) const;
  void run_scalar(const Step& step, const LoopArgs& args) const;

  std::span<const Step> steps_;
  const ModInputs& inputs_;
  const ModTile& tile_;
  std::byte* scratch_;
  int keys_;
  Span positions_;    // Of the queries along the diagonal.
  Phase lane_phase_;  // Of the values that vary along the lanes alone.
  Phase row_phase_;
  int rows_;
  int lanes_;
  int pitch_;   // Of per-element temporaries.
  Span chunk_;  // The rows that per-element steps are running on.
};

}  // namespace flexattn::cpu
