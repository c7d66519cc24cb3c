#pragma once

// Range analysis can tell that `doc[q] == doc[kv]` is false in a block only if the two ranges of
// labels do not overlap, which for labels in no order they nearly always do. So it also looks at a
// twin of such a table, which numbers the labels of each row in the order in which they appear.

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "expr/graph.h"
#include "expr/table.h"
#include "expr/table_summary.h"

namespace flexattn::expr {

class Labels {
 public:
  // Whether the node tests two entries for equality that differ only in their last index.
  static bool may_serve(const Graph& graph, const Node& node);

  // Gives twins to the summarized tables that gain from one. It reuses its memory.
  void attach(const Graph& graph, std::span<Table> tables);
  std::size_t bytes() const;

 private:
  struct Twin {
    std::vector<std::int32_t> numbers;
    std::vector<Extent> extents;
    TableSummary summary;
    Table table;
  };

  // The first entry of a run of equal labels.
  struct Run {
    std::int64_t label;
    std::int32_t* number;
    std::int32_t order;
  };

  void number(std::span<const int> members, std::span<Table> tables);
  void number_row(std::span<const int> members, std::span<const Table> tables, std::int64_t row);

  std::vector<Twin> twins_;  // By table.
  std::vector<Run> runs_;
};

}  // namespace flexattn::expr
