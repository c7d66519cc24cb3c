#include "plan/schedule.h"

#include <algorithm>
#include <tuple>

namespace flexattn::plan {
namespace {

// Reading a key costs about as much as this many rows' arithmetic on it, and packing and writing a
// row about as much as this many keys'.
constexpr double kKeyOverhead = 4;
constexpr double kRowOverhead = 16;

// Split points are multiples of the shortest part, which is long enough to hide the cost of its
// partial result. The two limits bound a KV head's partial results, whatever the lengths.
constexpr std::int64_t kShortestPart = 16 * kSplitGrid;
constexpr std::int64_t kMostParts = 256;
constexpr std::int64_t kMostPartialRows = 8192;

// The size of the fewest equal pieces, of at most `most`, that cover `total`.
std::int64_t even_piece(std::int64_t total, std::int64_t most) {
  return ceil_div(total, ceil_div(total, most));
}

Span piece(Span whole, std::int64_t begin, std::int64_t size) {
  return {begin, std::min(begin + size, whole.end)};
}

std::int64_t keys_per_part(std::int64_t keys, std::int64_t rows) {
  const std::int64_t most_parts = std::clamp<std::int64_t>(kMostPartialRows / rows, 1, kMostParts);
  return round_up(std::max<std::int64_t>(ceil_div(keys, most_parts), 1), kShortestPart);
}

}  // namespace

void Schedule::build(const Problem& problem, const Listing& listing, const Tiling& tiling) {
  problem_ = &problem;
  listing_ = &listing;
  tiling_ = tiling;
  items_.clear();
  merges_.clear();
  partial_slots_ = 0;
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

void Schedule::add(WorkItem item) {
  const Visits visited = visits(item);
  const auto rows = static_cast<double>(item.rows());
  item.keys = visited.keys.empty() ? Span{} : visited.keys;
  item.cost = visited.pairs * (1 + kKeyOverhead / rows) + kRowOverhead * rows;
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
  const std::int64_t part_keys =
      keys_per_part(whole.keys.end - problem_->requests[whole.request].first_key, whole.rows());
  const std::int64_t heads = even_piece(whole.heads.size(), kMostFoldedRows / whole.tokens.size());
  const Span listed = whole.keys.end > part_keys ? visits(whole).keys : whole.keys;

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
  for (std::int64_t key = round_down(listed.begin, part_keys); key < listed.end; key += part_keys) {
    part.keys = listed.intersect({key, key + part_keys});
    if (listed.size() <= part_keys || visits(part).pairs > 0) {
      add_part();
    }
  }
  if (part.part == whole.part) {
    add_part();  // Rows that see nothing must still be written.
  }
  if (part.part > 1) {
    for (WorkItem& item : std::span(items_).subspan(first_item)) {
      item.merge = static_cast<std::int32_t>(merges_.size());
    }
    merges_.push_back({whole.request, whole.heads, whole.rows(), part.part, partial_slots_});
    partial_slots_ += whole.rows() * part.part;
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
                .merge = static_cast<std::int32_t>(merges_.size()),
                .members = prefix.members};
  for (const std::int32_t b : members) {
    item.tokens.end += problem_->requests[b].q_len;
  }
  const std::int64_t part_keys = keys_per_part(prefix.keys, item.rows());
  for (std::int64_t key = 0; key < prefix.keys; key += part_keys, ++item.part) {
    item.keys = piece({0, prefix.keys}, key, part_keys);
    add(item);
  }
  for (const std::int32_t b : members) {
    WorkItem own = whole_head(b, heads);
    own.part = item.part;
    add_few_queries(own);
  }
}

// Large items stage each tile of keys for more rows, but the last ones decide how long threads
// wait for each other. So halve an item while it is a large share of the work left after it.
void Schedule::refine_tail() {
  const std::size_t count = items_.size();
  double left = cost_;
  for (std::size_t index = 0; index < count; ++index) {
    const double most = left / (2.0 * tiling_.threads);
    left -= items_[index].cost;
    const auto halve = [&](std::size_t at) {
      WorkItem& item = items_[at];
      const std::int64_t panels = ceil_div(item.tokens.size(), tiling_.panel_rows);
      if (item.cost <= most || !has_many_queries(problem_->requests[item.request]) ||
          item.heads.size() * panels == 1) {
        return false;
      }
      WorkItem rest = item;
      if (panels > 1) {
        rest.tokens.begin = item.tokens.end = item.tokens.begin + panels / 2 * tiling_.panel_rows;
      } else {
        rest.heads.begin = item.heads.end = item.heads.begin + item.heads.size() / 2;
      }
      rest.cost *=
          static_cast<double>(rest.rows()) / static_cast<double>(item.rows() + rest.rows());
      item.cost -= rest.cost;
      items_.push_back(rest);
      return true;
    };
    std::size_t next = items_.size();
    while (halve(index)) {
    }
    while (next < items_.size()) {
      next += halve(next) ? 0 : 1;
    }
  }
  if (items_.size() > count) {
    sort();
  }
}

// Turns shrink with the work that is left, down to single items.
void Schedule::group_turns() {
  turn_ends_.clear();
  double left = cost_;
  for (std::int64_t end = 0; end < std::ssize(items_);) {
    const double floor = left - left / (8.0 * tiling_.threads);
    do {
      left -= items_[end++].cost;
    } while (end < std::ssize(items_) && left - items_[end].cost >= floor);
    turn_ends_.push_back(end);
  }
}

// Ties keep the order of the tensors, so that neighbours find their keys in the cache.
void Schedule::sort() {
  const auto key = [](const WorkItem& item) {
    return std::tuple(-item.cost, item.request, item.heads.begin, item.tokens.begin, item.part);
  };
  std::ranges::sort(items_, {}, key);
}

}  // namespace flexattn::plan
