// Groups a schedule's items into the turns that threads take.

#include <algorithm>

#include "plan/schedule.h"

namespace flexattn::plan {
namespace {

// A turn takes at most one of this many parts of a thread's share of the work that is left.
constexpr double kTurns = 3;

// Nothing has fetched a turn's first keys. So short decodes stay together up to this many keys,
// unless that is more than this part of a thread's share.
constexpr double kShortTurnKeys = 2100;
constexpr double kShortTurnShare = 0.2;
constexpr double kEvenTurnShare = 0.52;  // If each thread can have as many whole merges.

// Joined items are parted where they would take more than one of this many turns of each thread.
constexpr double kJoinedTurns = 1.5;
constexpr double kJoinedImbalance = 1.15;  // Running their heads apart would cost more.

}  // namespace

bool Schedule::is_joinable(const WorkItem& item) const {
  return problem_->heads_adjoin && decodes(item) && item.heads.size() == problem_->group() &&
         item.members.empty();
}

std::span<const WorkItem> Schedule::first_joined(std::span<const WorkItem> items) const {
  if (items.empty() || !is_joinable(items.front())) {
    return items.first(items.empty() ? 0 : 1);
  }
  const std::int64_t most =
      std::min({std::ssize(items), kMostJoinedItems, kMostJoinedRows / items.front().rows()});
  const auto follows = [&](const WorkItem& last, const WorkItem& item) {
    return is_joinable(item) && item.request == last.request &&
           item.heads.begin == last.heads.end && item.origin == last.origin &&
           item.keys.begin == last.keys.begin && item.keys.end == last.keys.end;
  };
  std::int64_t count = 1;
  while (count < most && follows(items[count - 1], items[count])) {
    ++count;
  }
  return items.first(count);
}

// How many of the first items can stay joined, with the threads still ending at about the same
// time. The threads take them in waves, each as long as its first and largest.
std::int64_t Schedule::count_staying_joined(double total_cost) const {
  double time = 0;
  std::int64_t end = 0;
  for (std::int64_t taken = 0; end < std::ssize(items_); ++taken) {
    const std::int64_t count = std::ssize(first_joined(items().subspan(end)));
    time += taken % tiling_.threads == 0 ? static_cast<double>(count) * items_[end].cost : 0;
    if (time > kJoinedImbalance * total_cost / tiling_.threads) {
      break;
    }
    end += count;
  }
  return end;
}

// Turns shrink with the work that is left, down to single items. Joined items run so much faster
// that they stay together for longer.
void Schedule::group_turns(Span own) {
  if (tiling_.threads == 1 && !own.empty()) {
    turn_ends_.push_back(own.end);
    return;
  }
  double left = 0;
  for (const WorkItem& item : items().subspan(own.begin, own.size())) {
    left += item.cost;
  }
  const std::int64_t staying = problem_->heads_adjoin ? count_staying_joined(left) : 0;
  const bool merges_share_out = trees_.merges().size() % tiling_.threads == 0;
  const double short_turn =
      (merges_share_out ? kEvenTurnShare : kShortTurnShare) * cost_ / tiling_.threads;
  // A thread that has all the parts of a merge's node finds them in its own cache.
  const auto completes_node = [&](const WorkItem& item, const WorkItem& last) {
    return decodes(item) && item.part % kMergeWidth != 0 && item.merge == last.merge &&
           (kMergeWidth - 1) * item.cost < short_turn;
  };
  for (std::int64_t end = own.begin; end < own.end;) {
    const WorkItem& first = items_[end];
    const double key_cost = tiling_.key_overhead + static_cast<double>(first.rows());
    const double least = decodes(first) ? std::min(kShortTurnKeys * key_cost, short_turn) : 0;
    const double floor = left - std::max(left / (kTurns * tiling_.threads), least);
    const double joined_floor = left - left / (kJoinedTurns * tiling_.threads);
    do {
      const std::int64_t joined_end =
          end + std::ssize(first_joined(items().subspan(end, own.end - end)));
      do {
        left -= items_[end++].cost;
      } while (end < joined_end && (end < staying || left - items_[end].cost >= joined_floor));
    } while (end < own.end &&
             (left - items_[end].cost >= floor || completes_node(items_[end], items_[end - 1])));
    turn_ends_.push_back(end);
  }
}

}  // namespace flexattn::plan
