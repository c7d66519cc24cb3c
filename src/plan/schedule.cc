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
constexpr std::int64_t kShortestPart = 1024;
constexpr std::int64_t kMostParts = 256;
constexpr std::int64_t kMostPartialRows = 8192;

// Past this many rows, reading the keys again costs nothing next to the arithmetic.
constexpr std::int64_t kMostFoldedRows = 1024;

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
  merges_.clear();
  partial_slots_ = 0;
  most_rows_ = 0;
  cost_ = 0;
  for (std::int64_t b = 0; b < std::ssize(problem.requests); ++b) {
    const Request& request = problem.requests[b];
    for (std::int64_t head = 0; head < problem.heads && request.q_len > 0;
         head += problem.group()) {
      const WorkItem whole{.request = b,
                           .heads = {head, head + problem.group()},
                           .tokens = {0, request.q_len},
                           .keys = {0, request.kv_len}};
      if (request.q_len <= kFewQueries) {
        add_few_queries(whole);
      } else {
        add_many_queries(whole);
      }
    }
  }
  sort();
  if (tiling.threads > 1) {
    refine_tail();
  }
}

Schedule::Visits Schedule::visits(const WorkItem& item) const {
  Visits result{.keys = {item.keys.end, item.keys.begin}};
  const std::int64_t sharing = listing_->depends_on_head() ? 1 : item.heads.size();
  for (std::int64_t head = item.heads.begin; head < item.heads.end; head += sharing) {
    for (std::int64_t token = item.tokens.begin; token < item.tokens.end;) {
      const KeyRuns row = listing_->runs(item.request, head, token);
      const std::int64_t end = std::min(row.token_end, item.tokens.end);
      const auto first = std::ranges::partition_point(
          row.runs, [&](const mask::Run& run) { return row.keys(run).end <= item.keys.begin; });
      for (auto run = first; run != row.runs.end(); ++run) {
        const Span keys = row.keys(*run).intersect(item.keys);
        if (keys.empty()) {
          break;
        }
        result.keys = {std::min(result.keys.begin, keys.begin),
                       std::max(result.keys.end, keys.end)};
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

void Schedule::add_few_queries(const WorkItem& whole) {
  const std::int64_t most_parts =
      std::clamp<std::int64_t>(kMostPartialRows / whole.rows(), 1, kMostParts);
  const std::int64_t part_keys =
      round_up(std::max<std::int64_t>(ceil_div(whole.keys.end, most_parts), 1), kShortestPart);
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
    part.keys = piece(listed, key, part_keys);
    if (listed.size() <= part_keys || visits(part).pairs > 0) {
      add_part();
    }
  }
  if (part.part == 0) {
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
      if (item.cost <= most || problem_->requests[item.request].q_len <= kFewQueries ||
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

// Ties keep the order of the tensors, so that neighbours find their keys in the cache.
void Schedule::sort() {
  const auto key = [](const WorkItem& item) {
    return std::tuple(-item.cost, item.request, item.heads.begin, item.tokens.begin, item.part);
  };
  std::ranges::sort(items_, {}, key);
}

}  // namespace flexattn::plan
