#pragma once

// Cuts a problem into work items and orders them.

#include <cstdint>
#include <span>
#include <vector>

#include "core/math.h"
#include "plan/listing.h"
#include "plan/problem.h"

namespace flexattn::plan {

// A request with at most this many queries has few: all the queries that read one KV head share
// tiles, and its keys may be split.
inline constexpr std::int64_t kFewQueries = 64;

inline bool has_many_queries(const Request& request) { return request.q_len > kFewQueries; }

// Past this many rows, reading the keys again costs nothing next to the arithmetic.
inline constexpr std::int64_t kMostFoldedRows = 1024;

// Keys are split, and shared prefixes end, only at multiples of this.
inline constexpr std::int64_t kSplitGrid = 128;

// The sizes that a backend works in. A row is one query of one head.
struct Tiling {
  std::int64_t panel_rows = 1;   // Rows that one kernel call takes.
  std::int64_t item_panels = 1;  // Panels worth running against one tile of keys.
  int threads = 1;
};

// Some queries of some heads, which all read one KV head, against a range of keys.
struct WorkItem {
  std::int64_t request = 0;
  Span heads;
  Span tokens;
  Span keys;
  // With split keys, the item's result is one part of a Merge.
  std::int32_t merge = -1;
  std::int32_t part = 0;
  // For a SharedPrefix, its members. The item then has all the tokens of each, `tokens` only counts
  // them, and member i's Merge is `merge + i`.
  Span members = {};
  double cost = 0;  // In query-key pairs.

  std::int64_t rows() const { return heads.size() * tokens.size(); }
};

// The partial results for all rows of one request and KV head, laid out [heads][tokens][parts].
struct Merge {
  std::int64_t request = 0;
  Span heads;
  std::int64_t rows = 0;
  std::int64_t parts = 0;
  std::int64_t first_slot = 0;
};

// Where keys are split depends on the request alone. Everything that depends on the thread count,
// which is how rows are grouped and ordered, leaves each row's arithmetic as it is.
class Schedule {
 public:
  // Reuses its memory.
  void build(const Problem& problem, const Listing& listing, const Tiling& tiling);

  // Every row is in at least one. The most costly come first.
  std::span<const WorkItem> items() const { return items_; }
  // A thread takes a turn's items together, so that it can fetch each one's keys during the last.
  std::int64_t turns() const { return std::ssize(turn_ends_); }
  std::span<const WorkItem> turn(std::int64_t index) const {
    return {items_.data() + (index > 0 ? turn_ends_[index - 1] : 0),
            items_.data() + turn_ends_[index]};
  }
  std::span<const Merge> merges() const { return merges_; }
  std::int64_t partial_slots() const { return partial_slots_; }
  std::int64_t most_rows() const { return most_rows_; }
  double cost() const { return cost_; }

 private:
  struct Visits {
    Span keys;
    double pairs = 0;
  };

  Visits visits(const WorkItem& item) const;
  void add(WorkItem item);
  void add_many_queries(const WorkItem& whole);
  void add_few_queries(const WorkItem& whole);
  void add_shared_prefix(const SharedPrefix& prefix, Span heads);
  WorkItem whole_head(std::int64_t b, Span heads) const;
  void refine_tail();
  void sort();
  void group_turns();

  const Problem* problem_ = nullptr;
  const Listing* listing_ = nullptr;
  Tiling tiling_;
  std::vector<WorkItem> items_;
  std::vector<std::int64_t> turn_ends_;
  std::vector<Merge> merges_;
  std::int64_t partial_slots_ = 0;
  std::int64_t most_rows_ = 0;
  double cost_ = 0;
};

}  // namespace flexattn::plan
