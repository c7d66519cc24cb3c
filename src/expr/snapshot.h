#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "expr/graph.h"
#include "expr/table.h"
#include "expr/table_summary.h"

namespace flexattn::expr {

// A table is copied if its elements take at most this, broadcast ones counted once.
inline constexpr std::int64_t kMaxCopiedTableBytes = std::int64_t{16} << 20;

// A graph's tables as they were at one moment, with the summaries that make range analysis quick.
// Small tables are copied; large ones are borrowed from the graph, which must outlive this.
//
// A copy is row-major, but broadcast dimensions keep their stride of 0. It holds
// integers as i32 and floats as f32 where the values and the limit allow, so a Table's dtype may
// differ from its capture's.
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

  // Reuses its memory: it allocates only for tables larger, or more, than it has held. It does not
  // read borrowed tables. Throws Error(unsupported) for a table that is not on the host.
  void take(const Graph& graph) { fill(graph, false); }
  // Also summarizes borrowed row-major tables, which pays if the snapshot is used at length.
  void take_and_summarize_borrowed(const Graph& graph) { fill(graph, true); }
  // No snapshot at all: views of the tables, on any device, whose values may change between calls.
  void borrow(const Graph& graph);

  bool live() const { return live_; }
  std::span<const Table> tables() const { return tables_; }
  // The memory that it keeps alive.
  std::size_t bytes() const;

 private:
  struct Entry {
    DType dtype = DType::f32;  // As stored.
    std::int64_t count = 0;    // Of elements, broadcast ones counted once.
    bool copied = false;
    bool summarized = false;
    TableSummary summary;
  };

  void fill(const Graph& graph, bool summarize_borrowed);

  std::vector<Table> tables_;
  std::vector<Entry> entries_;
  std::shared_ptr<std::byte> memory_;
  std::size_t capacity_ = 0;
  std::shared_ptr<const Snapshot> source_;
  bool live_ = false;
};

}  // namespace flexattn::expr
