#pragma once

// Cuts a problem into work items and orders them.

#include <cstdint>
#include <span>
#include <vector>

#include "core/math.h"
#include "plan/key_split.h"
#include "plan/listing.h"
#include "plan/merges.h"
#include "plan/problem.h"
#include "plan/work.h"

namespace flexattn::plan {

// The sizes that a backend works in. A row is one query of one head.
struct Tiling {
  std::int64_t panel_rows = 1;   // Rows that one kernel call takes.
  std::int64_t item_panels = 1;  // Panels worth running against one tile of keys.
  std::int64_t vector_rows = 1;  // A panel costs as if its rows were a multiple of this.
  bool cuts_panels = false;      // Whether a row's bits are the same in any piece of its panel.
  // The most rows of few queries that a decode kernel takes. It joins items whose keys alternate.
  std::int64_t decode_rows = 0;
  int threads = 1;
  // Staging a key costs about as much as this many rows' arithmetic on it.
  double key_overhead = 4;
};

// The most that are joined.
inline constexpr std::int64_t kMostJoinedItems = 32;
inline constexpr std::int64_t kMostJoinedRows = 64;

// Where keys are split depends on the request alone. Everything that depends on the thread count,
// which is how rows are grouped and ordered, leaves each row's arithmetic as it is.
class Schedule {
 public:
  // Reuses its memory.
  void build(const Problem& problem, const Listing& listing, const Tiling& tiling);

  // Every row is in at least one. Those of each NUMA node are together, the most costly first.
  std::span<const WorkItem> items() const { return items_; }
  // A thread takes a turn's items together, so that it can fetch each one's keys during the last.
  std::int64_t turns() const { return std::ssize(turn_ends_); }
  std::span<const WorkItem> turn(std::int64_t index) const {
    return {items_.data() + (index > 0 ? turn_ends_[index - 1] : 0),
            items_.data() + turn_ends_[index]};
  }
  // Where the turns of each NUMA node end, as in WorkQueues.
  std::span<const std::int64_t> node_ends() const { return node_ends_; }
  bool decodes(const WorkItem& item) const {
    if (item.walk != Walk::plain) {
      return item.walk == Walk::by_token && item.heads.size() <= tiling_.decode_rows;
    }
    return item.uncut_rows() <= tiling_.decode_rows && !has_long_panels(*problem_, item);
  }
  // The first of `items`, and those after it that read the same keys of the next KV heads. A kernel
  // that takes them together reads memory in order.
  std::span<const WorkItem> first_joined(std::span<const WorkItem> items) const;
  const MergeTrees& trees() const { return trees_; }
  std::int64_t most_rows() const { return most_rows_; }
  double cost() const { return cost_; }

 private:
  // What sorting moves in place of an item.
  struct Rank {
    double negated_cost;
    std::int64_t request_and_part;
    std::int64_t head_and_token;
    std::int64_t index;

    auto operator<=>(const Rank&) const = default;
  };

  Visits visits(const WorkItem& item) const;
  double estimate(const WorkItem& item) const;
  void measure(WorkItem& item) const;
  void add(WorkItem item);
  void add_kv_head(Span heads);
  KeyReaders readers_of(const WorkItem& whole) const;
  void add_rows(const WorkItem& part);
  void add_in_pieces(const WorkItem& part, std::int64_t heads, std::int64_t tokens);
  void add_selected(const WorkItem& whole);
  void merge_parts(const WorkItem& whole, std::size_t first_item, std::int32_t parts);
  void add_request(const WorkItem& whole);
  void add_shared_prefix(const SharedPrefix& prefix, Span heads);
  WorkItem whole_head(std::int64_t b, Span heads) const;
  bool is_joinable(const WorkItem& item) const;
  template <class Take>
  void for_slices(const WorkItem& item, double most, const Take& take) const;
  double time_with_slices(double most);
  void slice_few_queries();
  bool halve(std::size_t index, double most, double most_of_panel);
  void refine_tail();
  void repeat_for_kv_heads();
  void sort();
  std::int64_t count_staying_joined(double total_cost) const;
  void sort_by_node();
  void group_turns(Span own);

  const Problem* problem_ = nullptr;
  const Listing* listing_ = nullptr;
  Tiling tiling_;
  // Unless the mask depends on the head, one KV head is planned, whose items stand for this many.
  std::int64_t copies_ = 1;
  std::vector<WorkItem> items_;
  std::vector<std::int64_t> turn_ends_;
  std::vector<std::int64_t> node_ends_;
  std::vector<Rank> ranks_;
  std::vector<WorkItem> spare_;
  std::vector<double> loads_;
  MergeTrees trees_;
  std::int64_t most_rows_ = 0;
  double cost_ = 0;
};

}  // namespace flexattn::plan
