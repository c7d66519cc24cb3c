#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "expr/graph.h"
#include "expr/labels.h"
#include "expr/table.h"
#include "expr/table_summary.h"

namespace flexattn::expr {

// A graph's tables as they were at one moment, with the summaries that make range analysis quick.
//
// A copy is row-major, but broadcast dimensions keep their stride of 0, and a table whose elements
// overlap keeps all its strides. A small one holds integers as i32 and floats as f32 where that
// changes no value, so a Table's dtype may differ from its capture's.
class Snapshot {
 public:
  Snapshot() = default;
  // The same values for `graph`, whose captures are among those of `source_graph` in any order.
  Snapshot(const std::shared_ptr<const Snapshot>& source, const Graph& source_graph,
           const Graph& graph);

  // Its tables point into it.
  Snapshot(const Snapshot&) = delete;
  Snapshot& operator=(const Snapshot&) = delete;
  Snapshot(Snapshot&&) noexcept = default;
  Snapshot& operator=(Snapshot&&) noexcept = default;
  ~Snapshot() = default;

  // Copies the tables. It reuses its memory, and so allocates only for tables larger, or more, than
  // it has held. Throws Error(unsupported) for a table that is not on the host.
  void take(const Graph& graph) { fill(graph, std::nullopt); }
  // For one call, during which the tables cannot change, and whose analysis looks at about `reads`
  // elements. It views the tables, and spends time only on those that analysis reads many times
  // over: they are summarized, for which one with gaps between its elements is first packed.
  void view(const Graph& graph, double reads) { fill(graph, reads); }
  // No snapshot at all: views of the tables, on any device, whose values may change between calls.
  void borrow(const Graph& graph);

  bool live() const { return live_; }
  std::span<const Table> tables() const { return tables_; }
  // The memory that it keeps alive.
  std::size_t bytes() const;

 private:
  struct Entry {
    enum class Kept { viewed, packed, as_laid_out };

    Kept kept = Kept::viewed;
    DType dtype = DType::f32;  // As stored.
    std::int64_t count = 0;    // Of stored elements.
    bool summarized = false;
    TableSummary summary;
  };

  static Entry entry_for(const Table& table, std::optional<double> reads);
  void fill(const Graph& graph, std::optional<double> reads);

  std::vector<Table> tables_;
  std::vector<Entry> entries_;
  Labels labels_;
  std::shared_ptr<std::byte> memory_;
  std::size_t capacity_ = 0;
  std::shared_ptr<const Snapshot> source_;
  bool live_ = false;
};

}  // namespace flexattn::expr
