#include "plan/schedule.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>

namespace flexattn::plan {
namespace {

// Packing and writing a row costs about as much as its arithmetic on this many keys.
constexpr double kRowOverhead = 16;

// A panel stays whole unless it could end later than the other threads by this share of the run.
constexpr double kLateShare = 0.05;

// Few queries are cut into slices for up to this many waves of the threads, each of which may take
// this much longer than its share.
constexpr int kMostWaves = 3;
constexpr double kWaveSlack = 1.1;

// Few queries are merged in bands of as many rows as their slices usually have.
constexpr std::int64_t kBandRows = 32;

// Rows that visit less than this share of their range of keys have gaps.
constexpr double kDense = 0.9;

}  // namespace

void Schedule::build(const Problem& problem, const Listing& listing, const Tiling& tiling) {
  problem_ = &problem;
  listing_ = &listing;
  tiling_ = tiling;
  items_.clear();
  trees_.clear();
  most_rows_ = 0;
  cost_ = 0;
  copies_ = listing.depends_on_head() ? 1 : problem.kv_heads;
  for (std::int64_t head = 0; head < problem.heads; head += copies_ * problem.group()) {
    add_kv_head({head, head + problem.group()});
  }
  sort();
  if (const std::size_t count = items_.size(); tiling.threads > 1) {
    refine_tail();
    slice_few_queries();
    if (items_.size() > count) {
      sort();
    }
  }
  repeat_for_kv_heads();
  turn_ends_.clear();
  node_ends_.clear();
  if (problem.placement.nodes.spreads()) {
    sort_by_node();
  }
  for (Span own; node_ends_.empty() || own.end < std::ssize(items_);) {
    own = {own.end, std::ranges::upper_bound(items_, std::ssize(node_ends_), {}, &WorkItem::node) -
                        items_.begin()};
    group_turns(own);
    node_ends_.push_back(turns());
  }
  for (std::int64_t index = 0; index < turns() && !trees_.merges().empty(); ++index) {
    trees_.place_parts(turn(index), !problem.heads_adjoin);  // Joined items write together.
  }
}

WorkItem Schedule::whole_head(std::int64_t b, Span heads) const {
  const Request& request = problem_->requests[b];
  return {.request = b,
          .heads = heads,
          .tokens = {0, request.q_len},
          .keys = {request.shared_keys, request.kv_len}};
}

void Schedule::add_kv_head(Span heads) {
  for (const SharedPrefix& prefix : problem_->prefixes) {
    add_shared_prefix(prefix, heads);
  }
  for (std::int64_t b = 0; b < std::ssize(problem_->requests); ++b) {
    if (const Request& request = problem_->requests[b];
        request.q_len > 0 && request.shared_keys == 0) {
      problem_->selection.given ? add_selected(whole_head(b, heads))
                                : add_request(whole_head(b, heads));
    }
  }
}

// Of all its rows, whatever its slice.
Visits Schedule::visits(const WorkItem& item) const {
  if (item.walk != Walk::plain) {
    return {item.keys, static_cast<double>(item.uncut_rows() * item.keys.size())};
  }
  if (item.members.empty()) {
    return listing_->visits(item.request, item.heads, item.tokens, item.keys);
  }
  Visits result{item.keys};
  for (std::int64_t member = item.members.begin; member < item.members.end; ++member) {
    const WorkItem own = whole_head(problem_->prefix_members[member], item.heads);
    result.pairs += listing_->visits(own.request, own.heads, own.tokens, item.keys).pairs;
  }
  return result;
}

double Schedule::estimate(const WorkItem& item) const {
  const auto rows = static_cast<double>(item.rows());
  const std::int64_t lanes =
      has_long_panels(*problem_, item) ? item.tokens.size() : item.rows_at_once();
  const double padding = decodes(item) ? 1
                                       : static_cast<double>(round_up(lanes, tiling_.vector_rows)) /
                                             static_cast<double>(lanes);
  return item.pairs * (padding + tiling_.key_overhead / static_cast<double>(item.rows_at_once())) +
         kRowOverhead * rows;
}

void Schedule::measure(WorkItem& item) const {
  const Visits visited = visits(item);
  item.keys = visited.keys;
  item.pairs = visited.pairs;
  item.cost = estimate(item);
}

void Schedule::add(WorkItem item) {
  measure(item);
  items_.push_back(item);
  most_rows_ = std::max(most_rows_, item.rows_at_once());
  cost_ += item.cost * static_cast<double>(copies_);
}

KeyReaders Schedule::readers_of(const WorkItem& whole) const {
  using enum KeyReaders::Kind;
  return {.kind = has_many_queries(problem_->requests[whole.request]) ? many_queries
                  : decodes(whole)                                    ? decoded
                                                                      : few_queries,
          .kv_heads = problem_->kv_heads,
          .rows = whole.rows(),
          .row_size = problem_->qk_dim + problem_->v_dim,
          .vector_rows = tiling_.vector_rows};
}

void Schedule::add_in_pieces(const WorkItem& part, std::int64_t heads, std::int64_t tokens) {
  WorkItem item = part;
  for (std::int64_t head = part.heads.begin; head < part.heads.end; head += heads) {
    for (std::int64_t token = 0; token < part.tokens.end; token += tokens) {
      item.heads = part.heads.intersect({head, head + heads});
      item.tokens = part.tokens.intersect({token, token + tokens});
      add(item);
    }
  }
}

// Heads come before tokens in filling an item, since the heads of a group see the same keys.
void Schedule::add_rows(const WorkItem& part) {
  std::int64_t tokens = part.tokens.size();
  const bool many = has_many_queries(problem_->requests[part.request]);
  const std::int64_t heads =
      even_piece(part.heads.size(), many ? tiling_.item_panels : kMostFoldedRows / tokens);
  if (many) {
    tokens = tiling_.panel_rows *
             even_piece(ceil_div(tokens, tiling_.panel_rows), tiling_.item_panels / heads);
  }
  add_in_pieces(part, heads, tokens);
}

// The items from `first_item` on are the parts.
void Schedule::merge_parts(const WorkItem& whole, std::size_t first_item, std::int32_t parts) {
  if (parts > 1) {
    for (WorkItem& item : std::span(items_).subspan(first_item)) {
      item.merge = static_cast<std::int32_t>(trees_.merges().size());
    }
    const bool in_bands = whole.tokens.size() == 1 ||
                          (!problem_->selection.given && !has_long_panels(*problem_, whole));
    trees_.add(whole.request, whole.heads, whole.rows(), parts,
               in_bands ? kBandRows : whole.rows());
  }
}

// The parts count on from `whole.part`.
void Schedule::add_request(const WorkItem& whole) {
  const KeyReaders readers = readers_of(whole);
  WorkItem part = whole;
  const std::size_t first_item = items_.size();
  // The keys that are kept before a window go with its first part.
  const Span gap = problem_->requests[whole.request].gap;
  const std::int64_t from = whole.walk == Walk::plain && !gap.empty() ? gap.end : whole.keys.begin;
  part.keys.begin = from;
  if (KeySplit::may_split(part.keys.size(), readers)) {
    const Visits visited = visits(part);
    const bool gaps = visited.pairs < kDense * static_cast<double>(visited.keys.size()) *
                                          static_cast<double>(whole.rows());
    const Span listed{round_down(visited.keys.begin, kSplitGrid), visited.keys.end};
    const KeySplit split(listed, readers, gaps);
    for (part.origin = listed.begin; part.origin < listed.end; part.origin = part.keys.end) {
      part.keys = split.part_from(part.origin);
      if (part.origin == listed.begin && from > whole.keys.begin) {
        part.origin = part.keys.begin = whole.keys.begin;
      }
      if (!gaps || visits(part).pairs > 0) {
        add_rows(part);
        ++part.part;
      }
    }
  }
  // A last part that is nearly as long counts as equal, which keeps it beside the others.
  if (readers.kind == KeyReaders::Kind::decoded && items_.size() >= first_item + 2) {
    const double lack = items_[items_.size() - 2].cost - items_.back().cost;
    if (lack > 0 && lack < items_.back().cost) {
      items_.back().cost = items_[items_.size() - 2].cost;
      cost_ += lack * static_cast<double>(copies_);
    }
  }
  if (part.part == whole.part) {
    part = whole;
    part.origin = whole.keys.begin;
    add_rows(part);  // Rows that see nothing must be written too.
    ++part.part;
  }
  merge_parts(whole, first_item, part.part);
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
  const KeySplit split({0, prefix.keys}, readers_of(item), false);
  for (; item.origin < prefix.keys; item.origin = item.keys.end, ++item.part) {
    item.keys = split.part_from(item.origin);
    add(item);
  }
  for (const std::int32_t b : members) {
    WorkItem own = whole_head(b, heads);
    own.part = item.part;
    add_request(own);
  }
}

// Calls `take` with even slices of the item that each do at most `most` of its present cost, if its
// kernel allows. Most items are their only slice.
template <class Take>
void Schedule::for_slices(const WorkItem& item, double most, const Take& take) const {
  if (item.cost <= most || decodes(item) || has_many_queries(problem_->requests[item.request])) {
    take(item);
    return;
  }
  const std::int64_t rows = item.rows();
  const std::int64_t step = tiling_.cuts_panels ? tiling_.vector_rows : tiling_.panel_rows;
  const std::int64_t steps = ceil_div(rows, step);
  const auto count =
      static_cast<std::int64_t>(std::min(std::ceil(item.cost / most), static_cast<double>(steps)));
  WorkItem slice = item;
  for (std::int64_t index = 0; index < count; ++index) {
    slice.slice = {slice.slice.end, std::min(ceil_div((index + 1) * steps, count) * step, rows)};
    slice.pairs = item.pairs * static_cast<double>(slice.rows()) / static_cast<double>(rows);
    slice.cost = estimate(slice);
    take(slice);
  }
}

// When the threads would end, if many queries can fill any gap.
double Schedule::time_with_slices(double most) {
  loads_.assign(tiling_.threads, 0);
  double total = 0;
  for (const WorkItem& item : items_) {
    for_slices(item, most, [&](const WorkItem& slice) {
      total += slice.cost * static_cast<double>(copies_);
      // The others only even the threads out.
      const bool counts = !has_many_queries(problem_->requests[item.request]) &&
                          slice.cost * tiling_.threads > kLateShare * cost_;
      for (std::int64_t copy = 0; counts && copy < copies_; ++copy) {
        std::ranges::pop_heap(loads_, std::greater());
        loads_.back() += slice.cost;
        std::ranges::push_heap(loads_, std::greater());
      }
    });
  }
  return std::max(std::ranges::max(loads_), total / tiling_.threads);
}

// Each slice stages all the keys for few rows, so there are as few as fill whole waves of threads.
void Schedule::slice_few_queries() {
  const auto can_slice = [&](const WorkItem& item) {
    return !decodes(item) && !has_many_queries(problem_->requests[item.request]);
  };
  if (std::ranges::none_of(items_, can_slice)) {
    return;
  }
  const double share = kWaveSlack * cost_ / tiling_.threads;
  double most = share;
  double least_time = std::numeric_limits<double>::infinity();
  for (int waves = 1; waves <= kMostWaves && least_time > share; ++waves) {
    if (const double time = time_with_slices(share / waves); time < least_time * (1 - kLateShare)) {
      least_time = time;
      most = share / waves;
    }
  }
  spare_.clear();
  for (const WorkItem& item : items_) {
    for_slices(item, most, [&](const WorkItem& slice) { spare_.push_back(slice); });
  }
  items_ = spare_;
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
  if (item.walk != Walk::plain) {
    // Regrouped rows share panels with other rows in each half, and fill them less.
    const bool regrouped = item.walk == Walk::by_block;
    if (item.tokens.size() == 1 ||
        (regrouped && (!tiling_.cuts_panels || item.cost <= most_of_panel))) {
      return false;
    }
    cut(item.tokens, rest.tokens, 1);
  } else if (item.tokens.size() > tiling_.panel_rows) {
    cut(item.tokens, rest.tokens, tiling_.panel_rows);
  } else if (item.heads.size() > 1) {
    cut(item.heads, rest.heads, 1);
  } else if (tiling_.cuts_panels && item.tokens.size() > tiling_.vector_rows &&
             item.cost > most_of_panel) {
    cut(item.tokens, rest.tokens, tiling_.vector_rows);
  } else {
    return false;
  }
  measure(item);
  measure(rest);
  items_.push_back(rest);
  return true;
}

// Large items stage each tile of keys for more rows, but the last ones decide how long threads
// wait for each other. So halve an item while it is a large share of the work left after it.
void Schedule::refine_tail() {
  const std::size_t count = items_.size();
  double left = cost_;
  for (std::size_t index = 0; index < count; ++index) {
    const double others = items_[index].cost * static_cast<double>(copies_ - 1);
    left -= others / 2;  // The middle one of its copies stands for all.
    const double most = left / (2.0 * tiling_.threads);
    const double most_of_panel = (left + kLateShare * cost_) / tiling_.threads;
    left -= others / 2 + items_[index].cost;
    std::size_t next = items_.size();
    while (halve(index, most, most_of_panel)) {
    }
    while (next < items_.size()) {
      next += halve(next, most, most_of_panel) ? 0 : 1;
    }
  }
}

// It keeps the order that `sort` would give.
void Schedule::repeat_for_kv_heads() {
  if (copies_ <= 1) {
    return;
  }
  const std::int64_t group = problem_->group();
  const auto merges = static_cast<std::int32_t>(trees_.merges().size());
  for (std::int64_t index = 0; index < (copies_ - 1) * merges; ++index) {
    const Merge merge = trees_.merges()[index];
    trees_.add(merge.request, merge.heads.shifted(group), merge.rows, merge.parts, merge.band_rows);
  }
  spare_ = items_;
  items_.clear();
  items_.reserve(spare_.size() * copies_);
  for (std::span<const WorkItem> rest = spare_; !rest.empty();) {
    const auto ties_end = std::ranges::find_if(rest, [&](const WorkItem& item) {
      return item.cost != rest.front().cost || item.request != rest.front().request ||
             (problem_->heads_adjoin && item.part != rest.front().part);
    });
    for (std::int32_t copy = 0; copy < copies_; ++copy) {
      for (const WorkItem& tie : std::span(rest.begin(), ties_end)) {
        WorkItem& item = items_.emplace_back(tie);
        item.heads = tie.heads.shifted(copy * group);
        item.merge += tie.merge >= 0 ? copy * merges : 0;
      }
    }
    rest = {ties_end, rest.end()};
  }
}

// Ties keep the order of the tensors, so that neighbours find their keys in the cache.
void Schedule::sort() {
  ranks_.clear();
  for (const WorkItem& item : items_) {
    ranks_.push_back({-item.cost, item.request << 32 | (problem_->heads_adjoin ? item.part : 0),
                      item.heads.begin << 32 | item.tokens.begin, std::ssize(ranks_)});
  }
  if (std::ranges::is_sorted(ranks_)) {
    return;
  }
  std::ranges::sort(ranks_);
  spare_.clear();
  for (const Rank& rank : ranks_) {
    spare_.push_back(items_[rank.index]);
  }
  std::ranges::copy(spare_, items_.begin());
}

// An item counts as lying where its middle key does, or with a selection its request's last. Those
// of one node keep their order.
void Schedule::sort_by_node() {
  const Problem& problem = *problem_;
  for (WorkItem& item : items_) {
    if (!item.keys.empty()) {
      const std::int64_t last = problem.requests[item.request].kv_len - 1;
      const KeyPlace middle = problem.key_place(
          item.request, item.walk == Walk::plain ? item.keys.begin + item.keys.size() / 2 : last);
      item.node =
          problem.placement.node_of(item.heads.begin / problem.group(), problem.pages[middle.page]);
    }
  }
  spare_ = items_;
  auto next = items_.begin();
  for (int node = 0; next != items_.end(); ++node) {
    next = std::ranges::copy_if(spare_, next, [&](const WorkItem& item) {
             return item.node == node;
           }).out;
  }
}

}  // namespace flexattn::plan
