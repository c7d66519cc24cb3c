#pragma once

#include <span>
#include <vector>

#include "expr/graph.h"
#include "expr/table.h"

namespace flexattn::expr {

// A graph's tables as they were at one moment, with the summaries that make range analysis quick.
// Small tables are copied; large ones are borrowed from the graph, which must outlive this.
class Snapshot {
 public:
  // Reuses its memory: it allocates only for tables larger, or more, than it has held.
  void take(const Graph& graph);

  std::span<const Table> tables() const { return tables_; }

 private:
  std::vector<Table> tables_;
};

}  // namespace flexattn::expr
