#include "cpu/attention/visibility.h"

#include <algorithm>
#include <memory>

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

// Sets the bits `rows` of the listed ones among `keys`, from the first word on. Returns which words
// are partial, or an empty span that `hull` passes over.
Span mark_runs(const plan::KeyRuns& listed, std::uint64_t rows, Span keys, bool has_mod,
               std::uint64_t* full, std::uint64_t* partial) {
  Span undecided{kTileKeys, 0};
  for (const mask::Run& run : listed.runs) {
    const Span part = listed.keys(run).intersect(keys).shifted(-keys.begin);
    if (part.empty()) {
      break;
    }
    const bool is_full = run.full || !has_mod;
    std::uint64_t* words = is_full ? full : partial;
    for (std::int64_t key = part.begin; key < part.end; ++key) {
      words[key] |= rows;
    }
    undecided = is_full ? undecided : hull(undecided, part);
  }
  return undecided;
}

}  // namespace

void PanelVisibility::start(const plan::Problem& problem, const plan::Listing& listing,
                            const Panel& panel) {
  const plan::Request& request = problem.requests[panel.queries[0].request];
  problem_ = &problem;
  listing_ = &listing;
  panel_ = panel;
  kept_ = request.kept;
  ruled_from_ = first_ruled_key(problem, request);
  std::construct_at(&dropped_);  // In the workspace, where no constructor has run.
  selected_block_ = 0;
  group_count_ = 0;
  for (int row = 0; row < panel.rows;) {
    const Query& query = panel.queries[row];
    const plan::KeyRuns listed = listing.runs(query.request, query.head, query.token);
    auto rows = static_cast<int>(
        panel.consecutive ? std::min<std::int64_t>(listed.token_end - query.token, panel.rows - row)
                          : 1);
    const auto is_alike = [&](const Query& other) {
      return other.request == query.request && other.token >= query.token &&
             other.token < listed.token_end &&
             (other.head == query.head || !listing.depends_on_head());
    };
    while (row + rows < panel.rows && is_alike(panel.queries[row + rows])) {
      ++rows;
    }
    const auto same = std::ranges::find_if(
        groups(), [&](const Group& group) { return group.listed.same_keys(listed); });
    Group& group = same != groups().end() ? *same : groups_[group_count_++] = {0, listed};
    group.rows |= (~std::uint64_t{0} >> (kMostPanelRows - rows)) << row;
    row += rows;
  }
}

void PanelVisibility::select(const SelectedBlocks& selected) {
  selected_block_ = selected.block();
  for (int row = 0; row < panel_.rows; ++row) {
    const Query& query = panel_.queries[row];
    const std::span blocks = selected.of(query.request, query.head, query.token);
    choices_[row] = {blocks.data(), blocks.data() + blocks.size()};
  }
}

std::int64_t PanelVisibility::seek_selected(std::int64_t key) {
  const std::int64_t block = key / selected_block_;
  std::int64_t first = kMaxPosition;
  for (Choices& left : std::span(choices_).first(panel_.rows)) {
    left.next = std::lower_bound(left.next, left.end, block);
    first = left.next < left.end ? std::min(first, *left.next * selected_block_) : first;
  }
  return std::max(first, key);
}

void PanelVisibility::hide_unselected(Span keys, Bits& full, Bits& partial) const {
  // A bit changes where its row's block begins and where it ends.
  std::array<std::uint64_t, kTileKeys + 1> changes{};
  for (int row = 0; row < panel_.rows; ++row) {
    for (const std::int32_t block : std::span(choices_[row].next, choices_[row].end)) {
      const Span own = keys.intersect(Span{0, selected_block_}.shifted(block * selected_block_));
      if (own.empty()) {
        break;
      }
      changes[own.begin - keys.begin] ^= std::uint64_t{1} << row;
      changes[own.end - keys.begin] ^= std::uint64_t{1} << row;
    }
  }
  std::uint64_t chosen = 0;
  for (std::int64_t key = 0; key < keys.size(); ++key) {
    chosen ^= changes[key];
    full[key] &= chosen;
    partial[key] &= chosen;
  }
}

std::int64_t PanelVisibility::seek(std::int64_t key) {
  if (panel_.keys.defined()) {
    return key;
  }
  key = seek_listed(key);
  for (std::int64_t chosen = 0; selected_block_ > 0 && (chosen = seek_selected(key)) != key;) {
    key = seek_listed(chosen);
  }
  while (dropped_ && dropped_->past(key) != key) {
    key = seek_listed(dropped_->past(key));
  }
  return key;
}

std::int64_t PanelVisibility::seek_listed(std::int64_t key) {
  std::int64_t first = key < kept_.end && !kept_.empty() ? kept_.begin : kMaxPosition;
  for (Group& group : groups()) {
    plan::KeyRuns& listed = group.listed;
    listed.skip_to(key);
    if (!listed.runs.empty()) {
      first = std::min(first, listed.keys(listed.runs.front()).begin);
    }
  }
  return std::max(first, key);
}

void PanelVisibility::hide_new_tokens(Span keys, std::uint64_t* full,
                                      std::uint64_t* partial) const {
  const plan::Problem& problem = *problem_;
  const plan::NewToken* tokens =
      &problem.new_tokens[problem.requests[panel_.queries[0].request].q_begin];
  const auto sees = [&](const plan::NewToken& seen, std::int32_t order, std::int64_t position) {
    const bool kept = ruled_from_ + (&seen - tokens) < kept_.end;
    return (!problem.trees || (order >= seen.order && order - seen.order < seen.subtree)) &&
           (problem.window == 0 || kept || position - seen.position < problem.window);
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

bool PanelVisibility::sees_all(Span keys, const BoundMod& mod) {
  return keys.end <= ruled_from_ && selected_block_ == 0 &&
         std::ranges::all_of(groups(), [&](const Group& group) {
           const plan::KeyRuns& listed = group.listed;
           return !listed.runs.empty() && (listed.runs.front().full || !mod.defined()) &&
                  listed.keys(listed.runs.front()).contains(keys);
         });
}

Span PanelVisibility::mark_kept(Span keys, const BoundMod& mod, std::uint64_t* full,
                                std::uint64_t* partial) const {
  Span undecided{kTileKeys, 0};
  keys.end = std::min(keys.end, kept_.end);
  // Only a block mask lists them row by row.
  const bool apart = problem_->blocks() != nullptr;
  for (int row = 0; row < (apart ? panel_.rows : 1); ++row) {
    const Query& query = panel_.queries[row];
    plan::KeyRuns listed = listing_->kept_runs(query.request, query.head, query.token);
    listed.skip_to(keys.begin);
    undecided =
        hull(undecided, mark_runs(listed, apart ? std::uint64_t{1} << row : all_rows(panel_), keys,
                                  mod.defined(), full, partial));
  }
  return undecided;
}

// As mark_runs, for all that the panel sees of the request's `keys`.
Span PanelVisibility::mark_listed(Span keys, const BoundMod& mod, std::uint64_t* full,
                                  std::uint64_t* partial) {
  Span undecided =
      kept_.intersect(keys).empty() ? Span{kTileKeys, 0} : mark_kept(keys, mod, full, partial);
  for (Group& group : groups()) {
    group.listed.skip_to(keys.begin);
    undecided =
        hull(undecided, mark_runs(group.listed, group.rows, keys, mod.defined(), full, partial));
  }
  if (keys.end > ruled_from_) {
    hide_new_tokens(keys, full, partial);
  }
  return undecided;
}

void PanelVisibility::look(Span keys, const BoundMod& mod, std::byte* scratch, TileMask& mask) {
  mask.hiding = {};
  mask.segment_count = 0;
  const KeyMap& map = panel_.keys;
  const Span real{map.real(keys.begin), map.real(keys.end - 1) + 1};
  if ((map.defined() ? seek_listed(real.begin) : seek(real.begin)) >= real.end) {
    return;
  }
  if (sees_all(real, mod)) {
    mask.segment_list[mask.segment_count++] = {0, keys.size()};
    return;
  }

  Bits partial;
  std::fill_n(partial.begin(), keys.size(), 0);
  std::fill_n(mask.visible.begin(), round_up(keys.size(), kKeyGroup), 0);
  Span undecided{kTileKeys, 0};
  for (std::int64_t at = 0; at < keys.size();) {
    const Span stretch = map.first_stretch({keys.begin + at, keys.end});
    const Span own = mark_listed(stretch, mod, &mask.visible[at], &partial[at]);
    undecided = own.empty() ? undecided : hull(undecided, own.shifted(at));
    at += stretch.size();
  }
  if (selected_block_ > 0) {
    hide_unselected(keys, mask.visible, partial);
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
