#include "plan/merges.h"

#include <algorithm>
#include <array>

namespace flexattn::plan {
namespace {

constexpr std::int64_t kUnplaced = -1;

}  // namespace

void MergeTrees::clear() {
  merges_.clear();
  nodes_.clear();
  part_slots_.clear();
  slots_ = 0;
}

void MergeTrees::add(std::int64_t request, Span heads, std::int64_t rows, std::int64_t parts,
                     std::int64_t band_rows) {
  const auto merge = static_cast<std::int32_t>(merges_.size());
  const std::int64_t first_node = std::ssize(nodes_);
  for (std::int64_t row = 0; row < rows; row += band_rows) {
    for (std::int32_t step = 1; step < parts; step *= kMergeWidth) {
      const std::int32_t span = step * kMergeWidth;
      const std::int64_t next_level = std::ssize(nodes_) + ceil_div(parts, span);
      for (std::int32_t part = 0; part < parts; part += span) {
        const std::int64_t children = ceil_div(std::min<std::int64_t>(parts - part, span), step);
        nodes_.push_back({merge,
                          part,
                          step,
                          static_cast<std::int32_t>(children),
                          span < parts ? next_level + part / span / kMergeWidth : -1,
                          {row, std::min(row + band_rows, rows)}});
      }
    }
  }
  merges_.push_back({request, heads, rows, parts, std::ssize(part_slots_), band_rows,
                     (std::ssize(nodes_) - first_node) / ceil_div(rows, band_rows), first_node});
  part_slots_.insert(part_slots_.end(), parts, kUnplaced);
}

// A turn that writes all the children of a node also does that node. All but the first child's
// slots are then free, and in the cache, for the turn's next parts.
void MergeTrees::place_parts(std::span<const WorkItem> turn, bool one_by_one) {
  std::array<std::int64_t, kMergeWidth - 1> spare{};
  std::int64_t spare_rows = 0;
  int spares = 0;
  int siblings = 0;  // Whole parts of one node that came in a row, up to the last item.
  const WorkItem* last = nullptr;
  for (const WorkItem& item : turn) {
    for (const Merge& merge : merges_of(item)) {
      std::int64_t& slot = part_slots_[merge.first_part + item.part];
      const bool whole = item.members.empty() && item.rows() == merge.rows;
      if (whole && spares > 0 && spare_rows == merge.rows) {
        slot = spare[--spares];
      } else if (slot == kUnplaced) {
        slot = slots_;
        slots_ += merge.rows;
      }
      const bool follows = item.part % kMergeWidth != 0 && last != nullptr &&
                           last->merge == item.merge && last->part + 1 == item.part;
      siblings = whole ? (follows ? siblings : 0) + 1 : 0;
      if (one_by_one && siblings == kMergeWidth) {
        spares = kMergeWidth - 1;
        spare_rows = merge.rows;
        std::copy_n(&slot + 1 - spares, spares, spare.begin());
      }
    }
    last = &item;
  }
}

}  // namespace flexattn::plan
