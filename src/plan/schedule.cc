#include "plan/schedule.h"

#include <algorithm>
#include <tuple>

#include "plan/key_split.h"

namespace flexattn::plan {
namespace {

// Packing and writing a row costs about as much as its arithmetic on this many keys.
constexpr double kRowOverhead = 16;

// A panel stays whole unless it could end later than the other threads by this share of the run.
constexpr double kLateShare = 0.05;

// A turn takes at most one of this many parts of a thread's share of the work that is left.
constexpr double kTurns = 3;

// Joined items are parted where they would take more than one of this many turns of each thread.
constexpr double kJoinedTurns = 1.5;
constexpr double kJoinedImbalance = 1.15;  // Running their heads apart would cost more.

// Rows that visit less than this share of their range of keys have gaps.
constexpr double kDense = 0.9;

// The size of the fewest equal pieces, of at most `most`, that cover `total`.
std::int64_t even_piece(std::int64_t total, std::int64_t most) {
  return ceil_div(total, ceil_div(total, most));
}

Span piece(Span whole, std::int64_t begin, std::int64_t size) {
  return {begin, std::min(begin + size, whole.end)};
}

}  // namespace

void Schedule::build(const Problem& problem, const Listing& listing, const Tiling& tiling) {
  problem_ = &problem;
  listing_ = &listing;
  tiling_ = tiling;
  items_.clear();
  trees_.clear();
  most_rows_ = 0;
  cost_ = 0;
  for (std::int64_t head = 0; head < problem.heads; head += problem.group()) {
    const Span heads{head, head + problem.group()};
    for (const SharedPrefix& prefix : problem.prefixes) {
      add_shared_prefix(prefix, heads);
    }
    for (std::int64_t b = 0; b < std::ssize(problem.requests); ++b) {
      const Request& request = problem.requests[b];
      if (has_many_queries(request)) {
        add_many_queries(whole_head(b, heads));
      } else if (request.q_len > 0 && request.shared_keys == 0) {
        add_few_queries(whole_head(b, heads));
      }
    }
  }
  sort();
  if (tiling.threads > 1) {
    refine_tail();
  }
  group_turns();
  for (std::int64_t index = 0; index < turns() && !trees_.merges().empty(); ++index) {
    trees_.place_parts(turn(index), !problem.heads_alternate);  // Joined items write together.
  }
}

WorkItem Schedule::whole_head(std::int64_t b, Span heads) const {
  const Request& request = problem_->requests[b];
  return {.request = b,
          .heads = heads,
          .tokens = {0, request.q_len},
          .keys = {request.shared_keys, request.kv_len}};
}

Schedule::Visits Schedule::visits(const WorkItem& item) const {
  Visits result{.keys = {item.keys.end, item.keys.begin}};
  if (!item.members.empty()) {
    for (std::int64_t member = item.members.begin; member < item.members.end; ++member) {
      WorkItem own = whole_head(problem_->prefix_members[member], item.heads);
      own.keys = item.keys;
      result.pairs += visits(own).pairs;
    }
    return {item.keys, result.pairs};
  }
  const std::int64_t sharing = listing_->depends_on_head() ? 1 : item.heads.size();
  for (std::int64_t head = item.heads.begin; head < item.heads.end; head += sharing) {
    for (std::int64_t token = item.tokens.begin; token < item.tokens.end;) {
      KeyRuns row = listing_->runs(item.request, head, token);
      const std::int64_t end = std::min(row.token_end, item.tokens.end);
      row.skip_to(item.keys.begin);
      for (const mask::Run& run : row.runs) {
        const Span keys = row.keys(run).intersect(item.keys);
        if (keys.empty()) {
          break;
        }
        result.keys = hull(result.keys, keys);
        result.pairs += static_cast<double>(keys.size() * (end - token) * sharing);
      }
      token = end;
    }
  }
  return result;
}

double Schedule::estimate(const WorkItem& item, double pairs) const {
  const auto rows = static_cast<double>(item.rows());
  const std::int64_t tokens = item.tokens.size();
  const double padding =
      has_many_queries(problem_->requests[item.request])
          ? static_cast<double>(round_up(tokens, tiling_.vector_rows)) / static_cast<double>(tokens)
          : 1;
  return pairs * (padding + tiling_.key_overhead / rows) + kRowOverhead * rows;
}

void Schedule::add(WorkItem item) {
  const Visits visited = visits(item);
  item.keys = visited.keys.empty() ? Span{} : visited.keys;
  item.cost = estimate(item, visited.pairs);
  items_.push_back(item);
  most_rows_ = std::max(most_rows_, item.rows());
  cost_ += item.cost;
}

// Heads come before tokens in filling an item, since the heads of a group see the same keys.
void Schedule::add_many_queries(const WorkItem& whole) {
  const std::int64_t heads = even_piece(whole.heads.size(), tiling_.item_panels);
  const std::int64_t tokens =
      tiling_.panel_rows *
      even_piece(ceil_div(whole.tokens.size(), tiling_.panel_rows), tiling_.item_panels / heads);
  WorkItem item = whole;
  for (std::int64_t head = whole.heads.begin; head < whole.heads.end; head += heads) {
    for (std::int64_t token = 0; token < whole.tokens.end; token += tokens) {
      item.heads = piece(whole.heads, head, heads);
      item.tokens = piece(whole.tokens, token, tokens);
      add(item);
    }
  }
}

// The parts count on from `whole.part`.
void Schedule::add_few_queries(const WorkItem& whole) {
  const std::int64_t heads = even_piece(whole.heads.size(), kMostFoldedRows / whole.tokens.size());
  Span listed = whole.keys;
  bool gaps = false;
  if (listed.end > KeySplit::longest_part(problem_->kv_heads, whole.rows())) {
    const Visits visited = visits(whole);
    listed = visited.keys.empty() ? Span{} : visited.keys;
    gaps = visited.pairs <
           kDense * static_cast<double>(listed.size()) * static_cast<double>(whole.rows());
  }
  listed.begin = round_down(listed.begin, kSplitGrid);
  const KeySplit split(listed, problem_->kv_heads, whole.rows(), gaps);

  const std::size_t first_item = items_.size();
  WorkItem part = whole;
  const auto add_part = [&] {
    WorkItem item = part;
    for (std::int64_t head = whole.heads.begin; head < whole.heads.end; head += heads) {
      item.heads = piece(whole.heads, head, heads);
      add(item);
    }
    ++part.part;
  };
  for (part.origin = listed.begin; part.origin < listed.end; part.origin = part.keys.end) {
    part.keys = split.part_from(part.origin);
    if (!gaps || visits(part).pairs > 0) {
      add_part();
    }
  }
  if (part.part == whole.part) {
    part = whole;
    add_part();  // Rows that see nothing must still be written.
  }
  if (part.part > 1) {
    for (WorkItem& item : std::span(items_).subspan(first_item)) {
      item.merge = static_cast<std::int32_t>(trees_.merges().size());
    }
    trees_.add(whole.request, whole.heads, whole.rows(), part.part);
  }
}

// The prefix is the first parts of each member's merge.
void Schedule::add_shared_prefix(const SharedPrefix& prefix, Span heads) {
  const std::span members =
      std::span(problem_->prefix_members).subspan(prefix.members.begin, prefix.members.size());
  WorkItem item{.request = members.front(),
                .heads = heads,
                .tokens = {},
                .keys = {},
                .merge = static_cast<std::int32_t>(trees_.merges().size()),
                .members = prefix.members};
  for (const std::int32_t b : members) {
    item.tokens.end += problem_->requests[b].q_len;
  }
  const KeySplit split({0, prefix.keys}, problem_->kv_heads, item.rows(), false);
  for (; item.origin < prefix.keys; item.origin = item.keys.end, ++item.part) {
    item.keys = split.part_from(item.origin);
    add(item);
  }
  for (const std::int32_t b : members) {
    WorkItem own = whole_head(b, heads);
    own.part = item.part;
    add_few_queries(own);
  }
}

// Cuts an item of many queries in two if it costs more than `most`. A single panel runs slower in
// pieces, so it has a limit of its own.
bool Schedule::halve(std::size_t index, double most, double most_of_panel) {
  WorkItem& item = items_[index];
  if (item.cost <= most || !has_many_queries(problem_->requests[item.request])) {
    return false;
  }
  // Both halves stage the keys, which a few threads feel more than a short wait.
  if (static_cast<double>(item.rows() * tiling_.threads) <= 8 * tiling_.key_overhead &&
      item.cost <= most_of_panel) {
    return false;
  }
  WorkItem rest = item;
  const auto cut = [](Span& first, Span& second, std::int64_t step) {
    second.begin = first.end = first.begin + ceil_div(first.size(), step) / 2 * step;
  };
  if (item.tokens.size() > tiling_.panel_rows) {
    cut(item.tokens, rest.tokens, tiling_.panel_rows);
  } else if (item.heads.size() > 1) {
    cut(item.heads, rest.heads, 1);
  } else if (tiling_.cuts_panels && item.tokens.size() > tiling_.vector_rows &&
             item.cost > most_of_panel) {
    cut(item.tokens, rest.tokens, tiling_.vector_rows);
  } else {
    return false;
  }
  item.cost = estimate(item, visits(item).pairs);
  rest.cost = estimate(rest, visits(rest).pairs);
  items_.push_back(rest);
  return true;
}

// Large items stage each tile of keys for more rows, but the last ones decide how long threads
// wait for each other. So halve an item while it is a large share of the work left after it.
void Schedule::refine_tail() {
  const std::size_t count = items_.size();
  double left = cost_;
  for (std::size_t index = 0; index < count; ++index) {
    const double most = left / (2.0 * tiling_.threads);
    const double most_of_panel = (left + kLateShare * cost_) / tiling_.threads;
    left -= items_[index].cost;
    std::size_t next = items_.size();
    while (halve(index, most, most_of_panel)) {
    }
    while (next < items_.size()) {
      next += halve(next, most, most_of_panel) ? 0 : 1;
    }
  }
  if (items_.size() > count) {
    sort();
  }
}

bool Schedule::is_joinable(const WorkItem& item) const {
  return problem_->heads_alternate && decodes(item) && item.heads.size() == problem_->group() &&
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
void Schedule::group_turns() {
  turn_ends_.clear();
  double left = 0;
  for (const WorkItem& item : items_) {
    left += item.cost;
  }
  const std::int64_t staying = problem_->heads_alternate ? count_staying_joined(left) : 0;
  for (std::int64_t end = 0; end < std::ssize(items_);) {
    const double floor = left - left / (kTurns * tiling_.threads);
    const double joined_floor = left - left / (kJoinedTurns * tiling_.threads);
    do {
      const std::int64_t joined_end = end + std::ssize(first_joined(items().subspan(end)));
      do {
        left -= items_[end++].cost;
      } while (end < joined_end && (end < staying || left - items_[end].cost >= joined_floor));
    } while (end < std::ssize(items_) && left - items_[end].cost >= floor);
    turn_ends_.push_back(end);
  }
}

// Ties keep the order of the tensors, so that neighbours find their keys in the cache.
void Schedule::sort() {
  const auto key = [&](const WorkItem& item) {
    return std::tuple(-item.cost, item.request, problem_->heads_alternate ? item.part : 0,
                      item.heads.begin, item.tokens.begin, item.part);
  };
  if (!std::ranges::is_sorted(items_, {}, key)) {
    std::ranges::sort(items_, {}, key);
  }
}

}  // namespace flexattn::plan
