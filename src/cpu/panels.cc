#include "cpu/panels.h"

#include <algorithm>
#include <limits>

namespace flexattn::cpu {
namespace {

// How many of an item's rows are cut into panels at a time.
std::int64_t stretch(const plan::Problem& problem, const plan::WorkItem& item) {
  return plan::has_many_queries(problem.requests[item.request]) ? item.tokens.size() : item.rows();
}

void list_queries(const plan::Problem& problem, const plan::WorkItem& item, Query* queries) {
  const auto add = [&](std::int64_t b, std::int64_t merge, Span tokens) {
    for (std::int64_t head = item.heads.begin; head < item.heads.end; ++head) {
      for (std::int64_t token = tokens.begin; token < tokens.end; ++token) {
        *queries++ = {static_cast<std::int32_t>(b), static_cast<std::int32_t>(merge),
                      static_cast<std::int32_t>(head), static_cast<std::int32_t>(token),
                      problem.query_position(problem.requests[b], token)};
      }
    }
  };
  if (item.members.empty()) {
    add(item.request, item.merge, item.tokens);
  }
  for (std::int64_t i = 0; i < item.members.size(); ++i) {
    const std::int32_t b = problem.prefix_members[item.members.begin + i];
    add(b, item.merge + i, {0, problem.requests[b].q_len});
  }
}

std::int64_t tile_start(const plan::WorkItem& item, std::int64_t key) {
  return item.origin + round_down(key - item.origin, kTileKeys);
}

// The listed keys of the first tile from `from` on that has any.
Span listed_tile(const plan::WorkItem& item, std::span<PanelState> panels, std::int64_t from) {
  std::int64_t listed = item.keys.end;
  for (PanelState& state : panels) {
    if (state.mask_owner == &state) {
      listed = std::min(listed, state.visibility.seek(from));
    }
  }
  return {listed, std::min(tile_start(item, listed) + kTileKeys, item.keys.end)};
}

}  // namespace

Scratch::Scratch(Arena& arena, const plan::Problem& problem, const ScratchSizes& sizes) {
  const std::int64_t qk_words = round_up(problem.qk_dim, kRowPadding) / sizes.depth;
  const std::int64_t v_words = padded_v_dim(problem);
  // The extra cache line keeps a kernel's rows out of one cache set.
  key_pitch = qk_words + kMostLanes;
  strip_step = (kTileKeys / sizes.depth + 1) * kMostLanes;
  query_words = qk_words * sizes.panel_rows;
  lost_offset = problem.dtype == DType::f32 ? v_words * sizes.panel_rows : 0;
  weighted_words = v_words * sizes.panel_rows + lost_offset;
  queries = arena.take<Query>(sizes.rows);
  panels = arena.take<PanelState>(sizes.panels);
  packed_queries = arena.take<float>(sizes.panels * query_words);
  weighted = arena.take<float>(sizes.panels * weighted_words);
  keys = arena.take<float>(kTileKeys * key_pitch);
  values = arena.take<float>(v_words / kMostLanes * strip_step);
  scores = arena.take<float>((kTileKeys + kMostLanes) * sizes.panel_rows);
  rows = arena.take<float>(kMostLanes * v_words);
  mods = arena.take<std::byte>(sizes.mod_bytes);
  onednn = arena.take<std::byte>(sizes.onednn_bytes);
}

std::int64_t count_panels(const plan::Problem& problem, const plan::WorkItem& item,
                          std::int64_t panel_rows) {
  const std::int64_t rows = stretch(problem, item);
  return item.rows() / rows * ceil_div(rows, panel_rows);
}

std::span<PanelState> start_panels(const Context& context, const plan::WorkItem& item,
                                   std::int64_t panel_rows, const Scratch& scratch) {
  const plan::Problem& problem = context.problem;
  list_queries(problem, item, scratch.queries);
  const plan::Request& request = problem.requests[item.request];
  const bool consecutive = plan::has_many_queries(request) && !request.placed;
  const std::int64_t rows = stretch(problem, item);
  const std::int64_t per_stretch = ceil_div(rows, panel_rows);
  const std::span panels(scratch.panels, count_panels(problem, item, panel_rows));
  for (std::int64_t index = 0; index < std::ssize(panels); ++index) {
    PanelState& state = panels[index];
    const std::int64_t first = index % per_stretch * panel_rows;
    state.panel = {scratch.queries + index / per_stretch * rows + first,
                   static_cast<int>(std::min(panel_rows, rows - first)), consecutive};
    state.mask_owner = context.listing.depends_on_head() ? &state : &panels[index % per_stretch];
    if (state.mask_owner == &state) {
      state.visibility.start(problem, context.listing, state.panel);
    }
    state.queries = scratch.packed_queries + index * scratch.query_words;
    state.weighted = scratch.weighted + index * scratch.weighted_words;
    state.largest.fill(-std::numeric_limits<float>::infinity());
    state.shift = state.largest;
    state.sum.fill(0);
    state.sum_lost.fill(0);
  }
  return panels;
}

bool next_tile(const Context& context, const plan::WorkItem& item, std::span<PanelState> panels,
               std::byte* mod_scratch, KeyTile& tile) {
  if (tile.seen.empty()) {
    tile.next = listed_tile(item, panels, item.keys.begin);
  }
  while (!tile.next.empty()) {
    tile.first = tile_start(item, tile.next.begin);
    tile.seen = {kTileKeys, 0};
    for (PanelState& state : panels) {
      if (state.mask_owner == &state) {
        state.visibility.look({tile.first, tile.next.end}, context.mask_mod, mod_scratch,
                              state.mask);
        tile.seen = state.mask.empty() ? tile.seen : hull(tile.seen, state.mask.hull());
      }
    }
    tile.next = listed_tile(item, panels, tile.first + kTileKeys);
    if (!tile.seen.empty()) {
      return true;
    }
  }
  return false;
}

}  // namespace flexattn::cpu
