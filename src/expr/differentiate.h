#pragma once

// The derivatives of a score mod, as more nodes of its graph.

#include <cstdint>
#include <span>
#include <vector>

#include "core/scalar.h"
#include "expr/graph.h"
#include "expr/table.h"
#include "expr/tangent.h"

namespace flexattn::expr {

// One place where a table is read. For each visible pair, with g the gradient of the mod's result:
//
//   a read   gradient[entry] += g * factor
//   a row    gradient[entry][d] += g * factor * partner[partner_entry][d], for each d
//
// An entry is the row-major number of an element or a row, and always lies within its table.
struct TableTerm {
  std::int32_t table = 0;
  NodeId entry = 0;           // int64
  NodeId factor = 0;          // float32
  std::int32_t partner = -1;  // For a row, the table on the other side of its `dot`.
  NodeId partner_entry = 0;
};

struct TableRow {
  const Table& table;
  std::int64_t offset;
  std::int64_t size;

  double operator[](std::int64_t d) const {
    return load_double(table.data, table.dtype, offset + d * table.strides[table.sizes.size() - 1]);
  }
};

// The row that a term's entry numbers.
TableRow row_at(const Table& table, std::int64_t entry);

struct Derivative {
  // The mod, with the same captures. The nodes below may come after its result and its fault.
  Graph graph;
  NodeId slope = 0;  // The derivative of the result by the score.
  std::vector<TableTerm> terms;
};

// `learned` lists the captures whose gradients are wanted.
//
// Steps have derivative 0, as have `stop_gradient`, and `abs` at 0. Where `min` and `max` tie, each
// side gets half. A side that is not selected contributes exactly 0, even if its own derivative is
// infinite or NaN.
Derivative differentiate(const Graph& graph, std::span<const std::int32_t> learned);

}  // namespace flexattn::expr
