#include <algorithm>
#include <limits>

#include "cpu/prefill.h"

namespace flexattn::cpu {
namespace {

// How many of an item's rows are cut into panels at a time.
std::int64_t stretch(const plan::Problem& problem, const plan::WorkItem& item) {
  return problem.requests[item.request].q_len > plan::kFewQueries ? item.tokens.size()
                                                                  : item.rows();
}

}  // namespace

std::int64_t count_panels(const plan::Problem& problem, const plan::WorkItem& item,
                          std::int64_t panel_rows) {
  const std::int64_t rows = stretch(problem, item);
  return item.rows() / rows * ceil_div(rows, panel_rows);
}

std::span<PanelState> start_panels(const Context& context, const plan::WorkItem& item,
                                   std::int64_t panel_rows, const PrefillScratch& scratch) {
  list_queries(context.problem, item, scratch.queries);
  const bool consecutive = context.problem.requests[item.request].q_len > plan::kFewQueries;
  const std::int64_t rows = stretch(context.problem, item);
  const std::int64_t per_stretch = ceil_div(rows, panel_rows);
  const std::span panels(scratch.panels, count_panels(context.problem, item, panel_rows));
  for (std::int64_t index = 0; index < std::ssize(panels); ++index) {
    PanelState& state = panels[index];
    const std::int64_t first = index % per_stretch * panel_rows;
    state.panel = {scratch.queries + index / per_stretch * rows + first,
                   static_cast<int>(std::min(panel_rows, rows - first)), consecutive};
    state.mask_owner = context.listing.depends_on_head() ? &state : &panels[index % per_stretch];
    if (state.mask_owner == &state) {
      state.visibility.start(context.listing, state.panel);
    }
    state.queries = scratch.packed_queries + index * scratch.query_words;
    state.weighted = scratch.weighted + index * scratch.weighted_words;
    std::fill_n(state.weighted, scratch.weighted_words, 0);
    state.largest.fill(-std::numeric_limits<float>::infinity());
    state.sum.fill(0);
  }
  return panels;
}

bool next_tile(const Context& context, const plan::WorkItem& item, std::span<PanelState> panels,
               std::byte* mod_scratch, KeyTile& tile) {
  std::int64_t from = tile.seen.empty() ? item.keys.begin : tile.first + kTileKeys;
  for (; from < item.keys.end; from = tile.first + kTileKeys) {
    std::int64_t listed = kMaxPosition;
    for (PanelState& state : panels) {
      if (state.mask_owner == &state) {
        listed = std::min(listed, state.visibility.seek(from));
      }
    }
    if (listed >= item.keys.end) {
      break;
    }
    tile = {round_down(listed, kTileKeys), {kTileKeys, 0}};
    const Span keys{tile.first, std::min(tile.first + kTileKeys, item.keys.end)};
    for (PanelState& state : panels) {
      if (state.mask_owner != &state) {
        continue;
      }
      state.visibility.look(keys, context.mask_mod, mod_scratch, state.mask);
      if (!state.mask.empty()) {
        const Span hull = state.mask.hull();
        tile.seen = {std::min(tile.seen.begin, hull.begin), std::max(tile.seen.end, hull.end)};
      }
    }
    if (!tile.seen.empty()) {
      return true;
    }
  }
  return false;
}

}  // namespace flexattn::cpu
