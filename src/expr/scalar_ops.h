#pragma once

// What each operation means, for one position.

#include <cstdint>
#include <span>

#include "expr/graph.h"
#include "expr/table.h"

namespace flexattn::expr {

// Where `index` points in a dimension of `size` > 0: from the end if negative, then clamped.
constexpr std::int64_t clamp_index(std::int64_t index, std::int64_t size) {
  const std::int64_t from_start = index < 0 ? index + size : index;
  return from_start < 0 ? 0 : (from_start < size ? from_start : size - 1);
}

// The value of node `id`, which is no leaf, given the values of its operands in order. Floats are
// computed in float64 and not rounded. The value of a row is its offset in elements, in `i`.
Value apply(const Graph& graph, NodeId id, std::span<const Value> operands,
            std::span<const Table> tables);

}  // namespace flexattn::expr
