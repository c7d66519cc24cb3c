#include "cpu/attention/negligible.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <limits>
#include <numbers>

#include "core/convert.h"
#include "core/scalar.h"
#include "cpu/mods/mod.h"
#include "plan/work.h"

namespace flexattn::cpu {
namespace {

using expr::Range;

constexpr double kInfinite = std::numeric_limits<double>::infinity();

// With fewer keys, the anchor's tile and the panel's own are nearly all that there is.
constexpr std::int64_t kLeastKeys = 3 * kTileKeys;

// A bound may read this many of a table's entries for each query and key in it. That excludes only
// tables with an entry for each pair, whose scan would cost what it saves.
constexpr std::int64_t kScannedPerPosition = 4;

// Keys whose biases differ by less than this are equally good anchors.
constexpr double kAnchorSlack = 1;

struct Scratch {
  Scratch(Arena& arena, const plan::Problem& problem)
      : ranges(take_ranges(arena, problem.score_graph())),
        anchor(arena.take<float>(round_up(problem.qk_dim, kMostLanes))),
        rows(arena.take<TileRows>(1)),
        runs(arena.take<plan::KeyRuns>(kMostPanelRows)) {}

  std::span<Range> ranges;
  float* anchor;
  TileRows* rows;
  plan::KeyRuns* runs;
};

Scratch scratch_at(std::byte* memory, const plan::Problem& problem) {
  Arena arena(memory);
  return {arena, problem};
}

std::span<float> take_floats(Arena& arena, std::int64_t count) {
  return {arena.take<float>(count), static_cast<std::size_t>(count)};
}

// Threads that race here note the same value.
template <class Measure>
float noted(float& note, const Measure& measure) {
  const std::atomic_ref shared(note);
  float value = shared.load(std::memory_order_relaxed);
  if (value < 0) {
    value = measure();
    shared.store(value, std::memory_order_relaxed);
  }
  return value;
}

Range between(double low, double high) { return {.low = low, .high = high}; }

}  // namespace

void NegligiblePlan::build(const plan::Problem& problem) {
  ends_.clear();
  scratch_bytes_ = 0;
  const expr::Graph* graph = problem.score_graph();
  if (graph == nullptr || problem.selection.given || (graph->uses() & expr::kUsesKv) == 0) {
    return;
  }
  // Few queries take as long to measure their keys as to use them.
  ends_.push_back(0);
  for (const plan::Request& request : problem.requests) {
    const bool worth = plan::has_many_queries(request) && request.kv_len >= kLeastKeys;
    const std::int64_t tiles =
        ceil_div(request.kv_len, kTileKeys) - request.window_key() / kTileKeys;
    ends_.push_back(ends_.back() + (worth ? tiles : 0));
  }
  Arena arena;
  const Scratch counted(arena, problem);
  scratch_bytes_ = any() ? static_cast<std::int64_t>(arena.used()) : 0;
}

// Some tokens of one head.
class Negligible::Search {
 public:
  Search(const Negligible& shared, std::int64_t b, std::int64_t head, Span tokens,
         std::byte* scratch)
      : shared_(shared),
        problem_(shared.problem_),
        arguments_(*shared.arguments_),
        request_(problem_.requests[b]),
        scratch_(scratch_at(scratch, problem_)),
        b_(b),
        head_(head),
        kv_head_(head / problem_.group()),
        tokens_(tokens),
        margin_(24 * std::numbers::ln2 + std::log(static_cast<double>(request_.kv_len))) {}

  // Whether the bias alone may sink some tile far enough below its highest, whatever the mask.
  bool has_decay() {
    const Span keys{0, request_.kv_len};
    limit_ = bound(tokens_, keys, between(0, 0)).high - margin_;
    bool found = limit_ == kInfinite;
    if (!found) {
      for_candidates(keys, [&](Span /*candidate*/) { return found = true; });
    }
    return found;
  }

  DroppedKeys find() {
    list_runs();
    Span best;
    Range all = between(kInfinite, -kInfinite);
    for (Span keys = whole_tiles(0); !keys.empty(); keys = whole_tiles(keys.end)) {
      const Range own = bound(tokens_, keys, between(0, 0));
      best = own.high >= all.high ? keys : best;
      all = between(std::min(all.low, own.low), std::max(all.high, own.high));
    }
    DroppedKeys dropped;
    if (!std::isfinite(all.high) || all.low >= all.high - margin_ ||
        !(weigh_anchor(heaviest_key(tokens_.begin, best)) ||
          weigh_anchor(heaviest_key(tokens_.end - 1, best)))) {
      return dropped;
    }
    for (Span keys = whole_tiles(0); !keys.empty(); keys = whole_tiles(keys.end)) {
      for_candidates(keys, [&](Span candidate) {
        const bool negligible = is_negligible(candidate);
        dropped.add(negligible ? candidate : Span());
        return negligible;
      });
    }
    return dropped;
  }

 private:
  Range bound(Span tokens, Span keys, const Range& score) const {
    const expr::Graph& graph = *problem_.score_graph();
    expr::analyze_scores(graph, arguments_.score_tables,
                         {.b = {b_, b_ + 1},
                          .h = Span{head_, head_ + 1}.shifted(problem_.head_offset),
                          .q = problem_.query_positions(request_, tokens),
                          .kv = problem_.key_positions(request_, keys)},
                         score, kScannedPerPosition * (kMostPanelRows + keys.size()),
                         scratch_.ranges);
    return scratch_.ranges[graph.result];
  }

  // Whether the last bound is of scores that are numbers, hide no key and cause no fault.
  bool is_plain(const Range& scores) const {
    return !scores.maybe_nan && scores.low > -kInfinite &&
           scratch_.ranges[problem_.score_graph()->fault].never();
  }

  // Offers `take` the stretches of tiles that a likely score leaves below the limit. One that it
  // refuses is offered in halves.
  template <class Take>
  void for_candidates(Span keys, const Take& take) const {
    const Range likely = bound(tokens_, keys, between(likely_score_, likely_score_));
    if (likely.low >= limit_ || likely.high == -kInfinite ||
        (likely.high < limit_ && is_plain(likely) && take(keys)) || keys.size() <= kTileKeys) {
      return;
    }
    const std::int64_t middle = keys.begin + ceil_div(keys.size(), kTileKeys) / 2 * kTileKeys;
    for_candidates({keys.begin, middle}, take);
    for_candidates({middle, keys.end}, take);
  }

  void list_runs() {
    for (std::int64_t token = tokens_.begin; token < tokens_.end;) {
      token =
          std::construct_at(scratch_.runs + run_lists_++, shared_.listing_->runs(b_, head_, token))
              ->token_end;
    }
  }

  // The first stretch from `key` on that lies in a full run of every query. It may end past the
  // keys.
  Span full_keys(std::int64_t key) const {
    Span keys{key, kMaxPosition};
    for (plan::KeyRuns listed : std::span(scratch_.runs, run_lists_)) {
      listed.skip_to(key);
      const auto full = std::ranges::find_if(listed.runs, [&](const mask::Run& run) {
        return run.full || problem_.mask_graph() == nullptr;
      });
      keys = keys.intersect(full != listed.runs.end() ? listed.keys(*full)
                                                      : Span{kMaxPosition, kMaxPosition});
    }
    return keys;
  }

  // The first stretch of tiles from `key` on that every query sees whole.
  Span whole_tiles(std::int64_t key) const {
    const std::int64_t end = std::min(request_.kv_len, first_ruled_key(problem_, request_));
    while (key < end) {
      const Span full = full_keys(key).intersect({0, end});
      const Span tiles = tiles_within(full, request_.kv_len);
      if (!tiles.empty()) {
        return tiles;
      }
      key = round_up(std::max(full.begin, full.end), kTileKeys);
    }
    return {};
  }

  // The key that the bias favours, for one query. Under a causal mask it is the last.
  std::int64_t heaviest_key(std::int64_t query, Span keys) const {
    const Span token{query, query + 1};
    const double enough = bound(token, keys, between(0, 0)).high - kAnchorSlack;
    for (Span later{keys.end - 1, keys.end}; keys.size() > 1;
         later = {keys.begin + keys.size() / 2, keys.end}) {
      const bool holds_it = bound(token, later, between(0, 0)).high >= enough;
      keys = holds_it ? later : Span{keys.begin, later.begin};
    }
    return keys.begin;
  }

  RowList key_rows(const plan::Rows& rows, const plan::Rows& scales, std::int64_t dim,
                   Span keys) const {
    TileRows& tile = *scratch_.rows;
    for (std::int64_t i = 0; i < keys.size(); ++i) {
      const plan::KeyPlace place = problem_.key_place(b_, keys.begin + i);
      tile.starts[i] = problem_.key_row(rows, b_, kv_head_, place);
      if (scales.data != nullptr) {
        tile.scales[i] = load_as<float>(problem_.key_row(scales, b_, kv_head_, place), 0);
      }
    }
    return {tile.starts.data(), keys.size(), dim, rows.dim_stride, rows.dtype, tile.scales.data()};
  }

  RowList keys_of(Span keys) const {
    return key_rows(arguments_.k, arguments_.k_scales, problem_.qk_dim, keys);
  }

  float value_size(Span keys) const {
    return shared_.sizes_->largest(
        key_rows(arguments_.v, arguments_.v_scales, problem_.v_dim, keys));
  }

  RowNorms measure_queries() const {
    const plan::Rows& q = arguments_.q;
    for (std::int64_t i = 0; i < tokens_.size(); ++i) {
      scratch_.rows->starts[i] = problem_.query_row(q, b_, head_, tokens_.begin + i);
    }
    return shared_.sizes_->norms(
        {scratch_.rows->starts.data(), tokens_.size(), problem_.qk_dim, q.dim_stride, q.dtype},
        scratch_.anchor);
  }

  // Sets the limit. False if the anchor may have no weight in some row.
  bool weigh_anchor(std::int64_t key) {
    const Span anchor{key, key + 1};
    const RowList row = keys_of(anchor);
    anchor_norm_ = shared_.sizes_->norms(row, nullptr).largest;
    std::fill(scratch_.anchor + row.size, scratch_.anchor + round_up(row.size, kMostLanes), 0);
    converters().load_row({const_cast<std::byte*>(row.starts[0]), row.dtype, row.stride},
                          {scratch_.anchor}, row.size,
                          has_row_scales(row.dtype) ? row.scales[0] : 1, nullptr);
    const RowNorms queries = measure_queries();
    query_norm_ = queries.largest * std::abs(arguments_.scale);
    likely_score_ = query_norm_ * anchor_norm_;
    anchor_value_ = value_size(anchor);
    if (!std::isfinite(likely_score_) || !std::isfinite(anchor_value_) || anchor_value_ == 0) {
      return false;
    }
    const double rounding = likely_score_ * static_cast<double>(row.size) * 0x1p-22;
    const auto [low, high] = std::minmax(
        {queries.least_dot * arguments_.scale, queries.greatest_dot * arguments_.scale});
    const Range scores = bound(tokens_, anchor, between(low - rounding, high + rounding));
    limit_ = scores.low - margin_;
    return is_plain(scores);
  }

  // The largest `measure` of the tiles of `keys`.
  template <class Measure>
  double largest(std::span<float> notes, Span keys, const Measure& measure) const {
    float* own = &notes[kv_head_ * shared_.plan_.tiles() + shared_.plan_.tiles_of(b_).begin];
    float most = 0;
    for (std::int64_t key = keys.begin; key < keys.end; key += kTileKeys) {
      most = std::max(most, noted(own[key / kTileKeys - request_.window_key() / kTileKeys],
                                  [&] { return measure(keys.intersect({key, key + kTileKeys})); }));
    }
    return most;
  }

  bool is_negligible(Span keys) const {
    const double norm = largest(shared_.key_norms_, keys, [&](Span tile) {
      return static_cast<float>(shared_.sizes_->norms(keys_of(tile), nullptr).largest);
    });
    const double reach = query_norm_ * norm;
    if (!std::isfinite(reach)) {
      return false;
    }
    const Range scores = bound(tokens_, keys, between(-reach, reach));
    if (!is_plain(scores) || scores.high >= limit_) {
      return false;
    }
    const double values =
        largest(shared_.value_sizes_, keys, [&](Span tile) { return value_size(tile); });
    // A weight multiplies its value in the output, and its key too in the query's gradient.
    const double excess =
        std::max(values / anchor_value_, 1.0) * std::max(norm / anchor_norm_, 1.0);
    return scores.high + std::log(excess) < limit_;
  }

  const Negligible& shared_;
  const plan::Problem& problem_;
  const plan::Arguments& arguments_;
  const plan::Request& request_;
  const Scratch scratch_;
  const std::int64_t b_;
  const std::int64_t head_;
  const std::int64_t kv_head_;
  const Span tokens_;
  const double margin_;  // How far below the anchor's a negligible key's score lies.
  std::int64_t run_lists_ = 0;
  double limit_ = 0;         // Modified scores below this are negligible.
  double query_norm_ = 0;    // The largest, times the scale.
  double likely_score_ = 0;  // What a tile's scores would be bounded by, with keys like the anchor.
  double anchor_norm_ = 0;
  double anchor_value_ = 0;
};

Negligible::Negligible(Arena& arena, const NegligiblePlan& plan, const plan::Problem& problem)
    : plan_(plan),
      problem_(problem),
      possible_(take_floats(arena, plan.any() ? std::ssize(problem.requests) * problem.heads : 0)),
      key_norms_(take_floats(arena, problem.kv_heads * plan.tiles())),
      value_sizes_(take_floats(arena, problem.kv_heads * plan.tiles())) {}

void Negligible::start(const plan::Listing& listing, const plan::Arguments& arguments, Isa isa) {
  listing_ = &listing;
  arguments_ = &arguments;
  sizes_ = &row_sizes(isa);
  for (const std::span<float> notes : {possible_, key_norms_, value_sizes_}) {
    std::ranges::fill(notes, -1);
  }
}

// The first and the last query have the farthest keys. Keys that a cache stored without their
// offsets do not show their lengths.
bool Negligible::is_possible(std::int64_t b, std::int64_t head, std::byte* scratch) const {
  const auto probe = [&]() -> float {
    const std::int64_t last = problem_.requests[b].q_len - 1;
    return plan::count_offsets(problem_, arguments_->k_offsets, b, head / problem_.group()) == 0 &&
                   (Search(*this, b, head, {last, last + 1}, scratch).has_decay() ||
                    Search(*this, b, head, {0, 1}, scratch).has_decay())
               ? 1
               : 0;
  };
  return plan_.any() && !plan_.tiles_of(b).empty() &&
         noted(possible_[b * problem_.heads + head], probe) != 0;
}

DroppedKeys Negligible::find(std::int64_t b, std::int64_t head, std::int64_t token,
                             std::int64_t panel_rows, std::byte* scratch) const {
  if (!is_possible(b, head, scratch)) {
    return {};
  }
  const Span tokens = Span{0, panel_rows}.shifted(round_down(token, panel_rows));
  return Search(*this, b, head, tokens.intersect({0, problem_.requests[b].q_len}), scratch).find();
}

}  // namespace flexattn::cpu
