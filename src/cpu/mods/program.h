#pragma once

// A mod's graph as a list of loops over a tile of queries and keys.

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "cpu/mods/loops.h"
#include "expr/graph.h"
#include "expr/ranges.h"

namespace flexattn::cpu {

// What a value varies with, and so how many times a tile computes it.
enum class Phase : std::uint8_t {
  uniform,   // Once.
  query,     // Once per query.
  key,       // Once per key.
  diagonal,  // Once per value of q - kv, as ALiBi, windows and relative positions are.
  element,   // For each pair.
};
inline constexpr int kPhases = 5;

// Where the queries of a tile lie.
enum class Layout : std::uint8_t {
  scattered,
  consecutive,  // In one batch entry and one head, counting up.
  // In one request of few queries. Dear functions of `q - kv` are computed along the diagonal of
  // all of those, and then spread over the pairs.
  few,
};

struct Step {
  enum class Kind : std::uint8_t {
    node,      // The graph's operation, on `in`.
    fused,     // `loop` alone says what it does.
    spread,    // For each pair, the value that `in` has along the diagonal.
    constant,  // `narrow` and `wide` hold it.
    scale,
    raw_score,  // The tile itself: q.k before the scale.
  };

  Kind kind = Kind::node;
  Phase phase = Phase::uniform;
  std::uint8_t inputs = 0;
  bool into_tile = false;  // It writes the new scores over the old.
  // A boolean for each pair that only logic uses. If queries are the lanes, it is a word for each
  // key, with a bit for each query.
  bool as_bits = false;
  expr::NodeId node = 0;  // Gives its type and range.
  Loop loop = nullptr;    // For integers that fit 32 bits. Without one it runs in scalar code.
  std::array<std::int32_t, kMaxRank> in{};  // Earlier steps.
  std::int32_t offset = 0;                  // Of its values in the scratch memory, in bytes.
  std::int32_t narrow = 0;
  std::int64_t wide = 0;
  Leeway leeway = {};  // If it has any, `loop` only approximates an exact node.
};

inline bool is_logic(expr::Op op) {
  using enum expr::Op;
  return op == bit_not || op == bit_and || op == bit_or || op == bit_xor;
}

inline bool is_comparison(expr::Op op) {
  using enum expr::Op;
  return op == less || op == less_equal || op == equal || op == not_equal;
}

// Per-element steps run on this many values at a time, so that their temporaries stay in L1.
inline constexpr int kChunkValues = 2048;

class ModProgram {
 public:
  // The steps that compute `root`. Reuses its memory.
  void compile(const expr::Graph& graph, std::span<const expr::Table> tables, expr::NodeId root,
               Layout layout, const ModLoops& loops);
  void clear() {
    steps_.clear();
    scratch_bytes_ = 0;
    adds_bias_ = false;
  }

  // Operands come before their users, and the last step is the result.
  std::span<const Step> steps() const { return steps_; }
  std::int64_t scratch_bytes() const { return scratch_bytes_; }
  Layout layout() const { return layout_; }
  // Whether all that it does for each pair is to scale the score, and add a value of the query or
  // of `q - kv`.
  bool adds_bias() const { return adds_bias_; }

 private:
  struct NodeInfo {
    Phase phase = Phase::uniform;
    // By how much it grows when q and kv both grow by one, if that is a constant.
    bool shifts_evenly = false;
    std::uint64_t shift = 0;
    int cost = 0;  // Of computing it for each pair, in simple loops.
    bool spreads = false;
    int users = 0;
    expr::NodeId user = 0;  // One of them.
    // Whether it is needed, and its step: in its own phase, and along the diagonal.
    std::array<bool, 2> needed{};
    std::array<std::int32_t, 2> step{};
  };

  void find_shifts(std::span<const expr::Table> tables);
  void find_phases(Layout layout);
  void mark_needed(expr::NodeId root);
  bool along_diagonal(expr::NodeId operand, Phase user) const;
  void emit(expr::NodeId id, Phase phase);
  void choose_loop(Step& step) const;
  Leeway leeway_of(expr::NodeId id) const;
  void simplify_division(Step& step);
  void fuse(Step& step);
  std::int32_t add(const Step& step);
  void drop_unused_steps();
  void choose_bits();
  void place_values();
  bool ends_in_bias() const;

  const expr::Graph* graph_ = nullptr;
  const ModLoops* loops_ = nullptr;
  Layout layout_ = Layout::scattered;
  std::vector<Step> steps_;
  std::int64_t scratch_bytes_ = 0;
  bool adds_bias_ = false;
  std::vector<NodeInfo> info_;
  std::vector<expr::Range> ranges_;
  std::vector<std::int32_t> marks_;
  std::vector<std::int32_t> free_slots_;
};

}  // namespace flexattn::cpu
