#pragma once

// Scalar evaluation of a whole graph: the oracle for every other reader.

#include <cstdint>
#include <span>
#include <vector>

#include "expr/graph.h"
#include "expr/table.h"

namespace flexattn::expr {

struct Position {
  std::int64_t b = 0;
  std::int64_t h = 0;
  std::int64_t q = 0;
  std::int64_t kv = 0;
};

// The captures' own, current values.
std::vector<Table> live_tables(const Graph& graph);

// Computes every node into `values`, which has room for them. Floats are float64, but for exact
// float32 nodes. Allocates nothing.
void evaluate(const Graph& graph, std::span<const Table> tables, const Position& position,
              double score, std::span<Value> values);

// Throws Error(mod_fault) for a position at which Graph::fault is true, naming the table and the
// index, or the zero divisor or negative exponent.
[[noreturn]] void throw_fault(const Graph& graph, std::span<const Table> tables,
                              const Position& position, double score);

}  // namespace flexattn::expr
