#pragma once

// The trees that add up split keys, and where their parts lie.

#include <cstdint>
#include <span>
#include <vector>

#include "plan/work.h"

namespace flexattn::plan {

// A tree's shape depends on its number of parts alone.
class MergeTrees {
 public:
  // Keeps the memory.
  void clear();
  // For at least two parts.
  void add(std::int64_t request, Span heads, std::int64_t rows, std::int64_t parts);

  // After the last `add`, call this once for each turn, to give slots to the parts that it writes.
  // `one_by_one` promises that each item climbs before the next one writes.
  void place_parts(std::span<const WorkItem> turn, bool one_by_one);

  std::span<const Merge> merges() const { return merges_; }
  std::span<const MergeNode> nodes() const { return nodes_; }
  // The first slot of each part.
  std::span<const std::int64_t> part_slots() const { return part_slots_; }
  std::int64_t slots() const { return slots_; }

  // The rows that must be written before a node is ready.
  std::int64_t rows_awaited(const MergeNode& node) const {
    return node.children * merges_[node.merge].rows;
  }

  // Call when `item` is done. `arrive(node, rows)` reports written rows to a node. If they were the
  // last, it does the node and returns true. So no thread ever waits for another.
  template <class Arrive>
  void climb(const WorkItem& item, const Arrive& arrive) const {
    Span member;
    for (const Merge& merge : merges_of(item)) {
      member = {member.end, member.end + merge.rows};
      std::int64_t node = merge.first_node + item.part / kMergeWidth;
      std::int64_t rows = item.own_rows().intersect(member).size();
      for (; rows > 0 && node >= 0 && arrive(node, rows); rows = merge.rows) {
        node = nodes_[node].parent;
      }
    }
  }

 private:
  std::span<const Merge> merges_of(const WorkItem& item) const {
    return item.merge < 0
               ? std::span<const Merge>()
               : merges().subspan(item.merge, std::max<std::int64_t>(item.members.size(), 1));
  }

  std::vector<Merge> merges_;
  std::vector<MergeNode> nodes_;
  std::vector<std::int64_t> part_slots_;
  std::int64_t slots_ = 0;
};

}  // namespace flexattn::plan
