#pragma once

#include <cstdint>
#include <span>

#include "expr/graph.h"
#include "expr/ranges.h"
#include "expr/table.h"
#include "mask/runs.h"

namespace flexattn::mask {

// Appends one row to `rows`: the blocks of `kv_block` keys, counted from box.kv.begin, as far as
// range analysis decides them over all of the box's batch entries, heads and queries. A block that
// it cannot decide, or that may fault, is partial. It evaluates no single position, and allocates
// only to grow `rows`. `scratch` has room for the graph's nodes. Tables on a GPU are not
// `readable`.
void bound_row(const expr::Graph& graph, std::span<const expr::Table> tables, const expr::Box& box,
               std::int64_t kv_block, std::span<expr::Range> scratch, RunRows& rows,
               bool readable = true);

}  // namespace flexattn::mask
