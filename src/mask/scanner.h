#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "expr/evaluate.h"
#include "expr/graph.h"
#include "expr/ranges.h"
#include "expr/table.h"

namespace flexattn::mask {

// Which kinds of position have been met.
struct Seen {
  bool visible = false;
  bool hidden = false;

  bool both() const { return visible && hidden; }
};

// Evaluates a mask mod as evaluate() does, but one operation at a time for a strip of keys. Nodes
// that do not depend on the key are computed once per query, and those that do not depend on the
// query once per box.
class Scanner {
 public:
  static constexpr int kLanes = 128;

  // Both must outlive it.
  Scanner(const expr::Graph& graph, std::span<const expr::Table> tables);

  // Adds to `seen` what the box holds. It has one batch entry, one head and at most kLanes keys.
  // With `check_fault` it visits every position and throws at a fault; without, it stops once both
  // kinds are seen.
  void scan(const expr::Box& box, bool check_fault, Seen& seen);

 private:
  std::int64_t* ints(expr::NodeId id) { return &ints_[slots_[id]]; }
  double* floats(expr::NodeId id) { return &floats_[slots_[id]]; }
  bool is_float(expr::NodeId id) const { return expr::is_floating(graph_.nodes[id].type); }

  void update(expr::NodeId id, const expr::Position& first, int lanes);
  void compute(expr::NodeId id, const expr::Position& first, int lanes);
  // These do the common operations, and return false for the others.
  bool compute_on_ints(expr::NodeId id, int lanes);
  bool compute_on_floats(expr::NodeId id, int lanes);
  bool compute_read(expr::NodeId id, int lanes);
  void compute_by_apply(expr::NodeId id, int lanes);

  const expr::Graph& graph_;
  std::span<const expr::Table> tables_;
  std::vector<std::int64_t> slots_;  // Where each node's lanes start, in ints_ or floats_.
  std::vector<bool> spread_;         // Whether a node that depends on the key uses it.
  std::vector<std::int64_t> ints_;
  std::vector<double> floats_;
};

}  // namespace flexattn::mask
