#pragma once

// Range analysis: bounds on every node over a box of positions.

#include <cstdint>
#include <limits>
#include <span>

#include "core/math.h"
#include "expr/graph.h"
#include "expr/table.h"

namespace flexattn::expr {

// No span is empty. The score may be any float.
struct Box {
  Span b;
  Span h;
  Span q;
  Span kv;
};

// Inclusive bounds: `min` and `max` for a boolean or an integer, the rest for a float.
struct Range {
  std::int64_t min = 0;
  std::int64_t max = 0;
  double low = 0;
  double high = 0;
  bool maybe_nan = false;

  bool always() const { return min == 1; }
  bool never() const { return max == 0; }
  bool fits_int32() const {
    return min >= std::numeric_limits<std::int32_t>::min() &&
           max <= std::numeric_limits<std::int32_t>::max();
  }
};

// Bounds every node into `ranges`, which has room for them. An integer that may wrap gets the
// whole int64 range. A table without a summary is scanned where a read can reach at most
// `scan_limit` of its elements, and is otherwise bounded by its dtype. Allocates nothing.
void analyze(const Graph& graph, std::span<const Table> tables, const Box& box,
             std::int64_t scan_limit, std::span<Range> ranges);

// The same, given bounds on the score. It also scans the tables of floats that decide no comparison
// or index, so that a score mod's result is bounded.
void analyze_scores(const Graph& graph, std::span<const Table> tables, const Box& box,
                    const Range& score, std::int64_t scan_limit, std::span<Range> ranges);

}  // namespace flexattn::expr
