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
  // For at least two parts. Unless `band_rows` covers all rows, each item has all of its heads'
  // tokens.
  void add(std::int64_t request, Span heads, std::int64_t rows, std::int64_t parts,
           std::int64_t band_rows);

  // After the last `add`, call this once for each turn, to give slots to the parts that it writes.
  // `one_by_one` promises that each item climbs before the next one writes.
  void place_parts(std::span<const WorkItem> turn, bool one_by_one);

  std::span<const Merge> merges() const { return merges_; }
  std::span<const MergeNode> nodes() const { return nodes_; }
  // The first slot of each part.
  std::span<const std::int64_t> part_slots() const { return part_slots_; }
  std::int64_t slots() const { return slots_; }

  // The rows that must be written before a node is ready.
  static std::int64_t rows_awaited(const MergeNode& node) {
    return node.children * node.rows.size();
  }

  // Call when `item` is done. `arrive(node, rows)` reports written rows to a node. If they were the
  // last, it does the node and returns true. So no thread ever waits for another.
  template <class Arrive>
  void climb(const WorkItem& item, const Arrive& arrive) const {
    Span member;
    for (const Merge& merge : merges_of(item)) {
      member = {member.end, member.end + merge.rows};
      const Span own = item.own_rows().intersect(member).shifted(-member.begin);
      const std::int64_t above =
          merge.band_rows < merge.rows ? item.heads.begin - merge.heads.begin : 0;
      const Span written = own.shifted(above * item.tokens.size());
      for (std::int64_t band = written.begin / merge.band_rows;
           !written.empty() && band * merge.band_rows < written.end; ++band) {
        std::int64_t node = merge.first_node + band * merge.band_nodes + item.part / kMergeWidth;
        const Span all = nodes_[node].rows;
        for (Span rows = written.intersect(all); node >= 0 && arrive(node, rows.size());
             rows = all) {
          node = nodes_[node].parent;
        }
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
