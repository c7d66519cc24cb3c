#include "cpu/attention/visibility.h"

#include <algorithm>

namespace flexattn::cpu {
namespace {

void find_segments(std::int64_t keys, std::uint64_t all, TileMask& mask) {
  mask.halves = {};
  for (std::int64_t begin = 0; begin < keys; begin += kKeyGroup) {
    const std::int64_t end = std::min(begin + kKeyGroup, keys);
    std::uint64_t any = 0;
    std::uint64_t every = all;
    for (std::int64_t key = begin; key < end; ++key) {
      any |= mask.visible[key];
      every &= mask.visible[key];
    }
    if (any == 0) {
      continue;
    }
    const auto extend = [&](Span& span, bool wanted) {
      span = wanted ? Span{span.empty() ? begin : span.begin, end} : span;
    };
    extend(mask.hiding, every != all);
    extend(mask.halves[0], any << kHalfPanel != 0);
    extend(mask.halves[1], any >> kHalfPanel != 0);
    if (mask.empty() || mask.segments().back().end != begin) {
      mask.segment_list[mask.segment_count++].begin = begin;
    }
    mask.segment_list[mask.segment_count - 1].end = end;
  }
}

}  // namespace

void PanelVisibility::start(const plan::Problem& problem, const plan::Listing& listing,
                            const Panel& panel) {
  const plan::Request& request = problem.requests[panel.queries[0].request];
  problem_ = &problem;
  panel_ = panel;
  ruled_from_ = first_ruled_key(problem, request);
  dropped_ = std::nullopt;
  group_count_ = 0;
  for (int row = 0; row < panel.rows;) {
    const Query& query = panel.queries[row];
    const plan::KeyRuns listed = listing.runs(query.request, query.head, query.token);
    const auto rows = static_cast<int>(
        panel.consecutive ? std::min<std::int64_t>(listed.token_end - query.token, panel.rows - row)
                          : 1);
    const auto same = std::ranges::find_if(
        groups(), [&](const Group& group) { return group.listed.same_keys(listed); });
    Group& group = same != groups().end() ? *same : groups_[group_count_++] = {0, listed};
    group.rows |= (~std::uint64_t{0} >> (kMostPanelRows - rows)) << row;
    row += rows;
  }
}

std::int64_t PanelVisibility::seek(std::int64_t key) {
  key = seek_listed(key);
  while (dropped_ && dropped_->past(key) != key) {
    key = seek_listed(dropped_->past(key));
  }
  return key;
}

std::int64_t PanelVisibility::seek_listed(std::int64_t key) {
  std::int64_t first = kMaxPosition;
  for (Group& group : groups()) {
    plan::KeyRuns& listed = group.listed;
    listed.skip_to(key);
    if (!listed.runs.empty()) {
      first = std::min(first, listed.keys(listed.runs.front()).begin);
    }
  }
  return std::max(first, key);
}

void PanelVisibility::hide_new_tokens(Span keys, Bits& full, Bits& partial) const {
  const plan::Problem& problem = *problem_;
  const plan::NewToken* tokens =
      &problem.new_tokens[problem.requests[panel_.queries[0].request].q_begin];
  const auto sees = [&](const plan::NewToken& seen, std::int32_t order, std::int64_t position) {
    return (!problem.trees || (order >= seen.order && order - seen.order < seen.subtree)) &&
           (problem.window == 0 || position - seen.position < problem.window);
  };
  const std::span queries(panel_.queries, panel_.rows);
  const auto order_of = [&](const Query& query) { return tokens[query.token].order; };
  const auto [first, last] = std::ranges::minmax(queries, {}, order_of);
  const std::int64_t furthest = std::ranges::max(queries, {}, &Query::position).position;
  for (std::int64_t key = std::max(keys.begin, ruled_from_); key < keys.end; ++key) {
    const plan::NewToken& seen = tokens[key - ruled_from_];
    // In a long chain, most keys are seen by all of a panel.
    if (sees(seen, order_of(first), furthest) && sees(seen, order_of(last), furthest)) {
      continue;
    }
    std::uint64_t shown = 0;
    for (int row = 0; row < panel_.rows; ++row) {
      shown |= static_cast<std::uint64_t>(sees(seen, order_of(queries[row]), queries[row].position))
               << row;
    }
    full[key - keys.begin] &= shown;
    partial[key - keys.begin] &= shown;
  }
}

void PanelVisibility::look(Span keys, const BoundMod& mod, std::byte* scratch, TileMask& mask) {
  mask.hiding = {};
  mask.segment_count = 0;
  if (seek(keys.begin) >= keys.end) {
    return;
  }
  const auto is_full = [&](const mask::Run& run) { return run.full || !mod.defined(); };
  if (keys.end <= ruled_from_ && std::ranges::all_of(groups(), [&](const Group& group) {
        const plan::KeyRuns& listed = group.listed;
        return !listed.runs.empty() && is_full(listed.runs.front()) &&
               listed.keys(listed.runs.front()).contains(keys);
      })) {
    mask.segment_list[mask.segment_count++] = {0, keys.size()};
    return;
  }

  Bits partial;
  std::fill_n(partial.begin(), keys.size(), 0);
  std::fill_n(mask.visible.begin(), round_up(keys.size(), kKeyGroup), 0);
  Span undecided{kTileKeys, 0};
  for (const Group& group : groups()) {
    for (const mask::Run& run : group.listed.runs) {
      const Span part = group.listed.keys(run).intersect(keys).shifted(-keys.begin);
      if (part.empty()) {
        break;
      }
      auto& words = is_full(run) ? mask.visible : partial;
      const std::uint64_t rows = group.rows;
      for (std::int64_t key = part.begin; key < part.end; ++key) {
        words[key] |= rows;
      }
      if (!is_full(run)) {
        undecided = hull(undecided, part);
      }
    }
  }
  if (keys.end > ruled_from_) {
    hide_new_tokens(keys, mask.visible, partial);
  }
  if (!undecided.empty()) {
    mod.apply_mask({panel_, undecided.shifted(keys.begin)}, &partial[undecided.begin], scratch);
    for (std::int64_t key = undecided.begin; key < undecided.end; ++key) {
      mask.visible[key] |= partial[key];
    }
  }
  find_segments(keys.size(), all_rows(panel_), mask);
}

}  // namespace flexattn::cpu
