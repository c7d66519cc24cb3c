#include "cpu/attention/panels.h"

#include <algorithm>
#include <limits>

#include "core/scalar.h"

namespace flexattn::cpu {
namespace {

// How many of an item's rows are cut into panels at a time.
std::int64_t stretch(const plan::Problem& problem, const plan::WorkItem& item) {
  return plan::has_long_panels(problem, item) ? item.tokens.size() : item.rows_at_once();
}

void list_queries(const plan::Problem& problem, const plan::WorkItem& item, Query* queries) {
  const auto count = static_cast<std::int32_t>(item.tokens.size());
  for (const std::int32_t row : item.listed) {
    const auto token = static_cast<std::int32_t>(item.tokens.begin + row % count);
    *queries++ = {static_cast<std::int32_t>(item.request), -1,
                  static_cast<std::int32_t>(item.heads.begin + row / count), token,
                  problem.query_position(problem.requests[item.request], token)};
  }
  Span wanted = item.own_rows();
  const auto add = [&](std::int64_t b, std::int64_t merge, Span tokens) {
    for (std::int64_t head = item.heads.begin; head < item.heads.end; ++head) {
      const Span own = tokens.intersect(wanted.shifted(tokens.begin));
      wanted = wanted.shifted(-tokens.size());
      for (std::int64_t token = own.begin; token < own.end; ++token) {
        *queries++ = {static_cast<std::int32_t>(b), static_cast<std::int32_t>(merge),
                      static_cast<std::int32_t>(head), static_cast<std::int32_t>(token),
                      problem.query_position(problem.requests[b], token)};
      }
    }
  };
  if (item.members.empty() && item.listed.empty()) {
    add(item.request, item.merge, item.tokens);
  }
  for (std::int64_t i = 0; i < item.members.size(); ++i) {
    const std::int32_t b = problem.prefix_members[item.members.begin + i];
    add(b, item.merge + i, {0, problem.requests[b].q_len});
  }
}

// `owner` is the panel whose mask serves this one unless masks depend on the head. The
// kernel reads the softmax state of `lanes` rows.
void start_panel(const Context& context, const Panel& panel, const PanelState& owner,
                 std::int64_t lanes, PanelState& state) {
  state.panel = panel;
  state.mask_owner = context.listing.depends_on_head() ? &state : &owner;
  if (state.mask_owner == &state) {
    state.visibility.start(context.problem, context.listing, state.panel);
  }
  constexpr std::int64_t kPiece = 4;  // Of a fixed size, which needs no call.
  static_assert(kMostPanelRows % kPiece == 0);
  for (std::int64_t row = 0; row < lanes; row += kPiece) {
    std::fill_n(&state.largest[row], kPiece, -std::numeric_limits<float>::infinity());
    std::fill_n(&state.shift[row], kPiece, -std::numeric_limits<float>::infinity());
    std::fill_n(&state.sum[row], kPiece, 0.0F);
    std::fill_n(&state.sum_lost[row], kPiece, 0.0F);
    std::fill_n(&state.lse_sums[row], kPiece, ExpSum());
  }
}

// How each stretch of an item's rows is cut into panels. A single vector has too few sums for the
// micro-kernel, so a last one takes `movable` rows of its neighbour's.
class PanelCuts {
 public:
  PanelCuts(std::int64_t rows, std::int64_t panel_rows, std::int64_t movable)
      : rows_(rows),
        panel_rows_(panel_rows),
        count_(ceil_div(rows, panel_rows)),
        borrowed_(panel_rows > 2 * movable && rows - (count_ - 1) * panel_rows <= movable ? movable
                                                                                          : 0) {}

  std::int64_t count() const { return count_; }  // In one stretch.
  Span rows_of(std::int64_t panel) const {
    return Span{edge(panel % count_), edge(panel % count_ + 1)}.shifted(panel / count_ * rows_);
  }

 private:
  std::int64_t edge(std::int64_t panel) const {
    const bool last = panel > 0 && panel == count_ - 1;
    return std::min(panel * panel_rows_ - (last ? borrowed_ : 0), rows_);
  }

  std::int64_t rows_;
  std::int64_t panel_rows_;
  std::int64_t count_;
  std::int64_t borrowed_;
};

bool may_drop_keys(const Context& context, const plan::WorkItem& item, const Scratch& scratch) {
  for (std::int64_t head = item.heads.begin; head < item.heads.end && item.members.empty();
       ++head) {
    if (context.negligible.is_possible(item.request, head, scratch.mods)) {
      return true;
    }
  }
  return false;
}

// Takes each panel's negligible keys from it. Returns whether there were any.
bool drop_keys(const Context& context, std::span<PanelState> panels, const Scratch& scratch) {
  bool any = false;
  for (PanelState& state : panels) {
    const Query& first = *state.panel.queries;
    const DroppedKeys keys = context.negligible.find(first.request, first.head, first.token,
                                                     scratch.panel_rows, scratch.mods);
    state.visibility.drop(keys);
    any = any || !keys.empty();
  }
  return any;
}

void queue_query_rows(const plan::Problem& problem, const plan::WorkItem& item,
                      const plan::Rows& rows, std::int64_t dim, FetchQueue& queue) {
  if (rows.dim_stride != 1 || !item.members.empty() || !item.slice.empty() ||
      item.walk == plan::Walk::by_block) {
    return;
  }
  const std::int64_t bytes = dim * static_cast<std::int64_t>(size_of(rows.dtype));
  const std::int64_t tokens = rows.token_step == bytes ? item.tokens.size() : 1;
  const std::int64_t heads = rows.head_step == bytes && tokens == 1 ? item.heads.size() : 1;
  for (std::int64_t head = item.heads.begin; head < item.heads.end; head += heads) {
    for (std::int64_t token = item.tokens.begin; token < item.tokens.end; token += tokens) {
      queue.add(problem.query_row(rows, item.request, head, token), heads * tokens * bytes);
    }
  }
}

}  // namespace

void PanelState::add_to_lse(Span rows, const float* sums, float scale) {
  for (std::int64_t row = rows.begin; row < rows.end; ++row) {
    lse_sums[row].add(double{shift[row]} * scale, *sums++);
  }
}

Scratch::Scratch(Arena& arena, const plan::Problem& problem, const ScratchSizes& sizes)
    : TileBuffers(), panel_rows(sizes.panel_rows), movable_rows(sizes.movable_rows) {
  const std::int64_t qk_words = round_up(problem.qk_dim, kRowPadding) / sizes.depth;
  const std::int64_t v_words = padded_v_dim(problem);
  // The extra cache line keeps a kernel's rows out of one cache set.
  key_pitch = qk_words + kMostLanes;
  strip_step = (kTileKeys / sizes.depth + 1) * kMostLanes;
  query_words = qk_words * sizes.panel_rows;
  lost_offset = sizes.compensated ? v_words * sizes.panel_rows : 0;
  weighted_words = v_words * sizes.panel_rows + lost_offset;
  // The decode kernel may keep queries in f32, whatever the depth.
  const std::int64_t decoded = std::max(std::min(sizes.rows, sizes.decode_rows), sizes.joined_rows);
  const std::int64_t buffers = std::max(sizes.panels, ceil_div(decoded * sizes.depth, panel_rows));
  queries = arena.take<Query>(std::max(sizes.rows, sizes.joined_rows));
  panels = arena.take<PanelState>(std::max(sizes.panels, sizes.joined_items));
  packed_queries = arena.take<float>(buffers * query_words);
  weighted = arena.take<float>(buffers * weighted_words);
  keys = arena.take<float>(kTileKeys * key_pitch);
  values = arena.take<float>(v_words / kMostLanes * strip_step);
  scores = arena.take<float>((kTileKeys + kMostLanes) * std::max(panel_rows, sizes.joined_rows));
  rows = arena.take<float>(kMostLanes * v_words);
  mods = arena.take<std::byte>(sizes.mod_bytes);
  room = arena.take<std::byte>(sizes.room_bytes);
  byte_room = arena.take<std::byte>(sizes.byte_room_bytes);
  byte_query_words = sizes.byte_query_words;
  byte_queries = arena.take<float>(sizes.panels * byte_query_words);
  const bool may_lack_offsets = problem.page_size > 0 && !is_compute_dtype(problem.v_dtype);
  finite_values = arena.take<std::byte>(
      kTileKeys * bytes_of(may_lack_offsets ? DType::f32 : problem.v_dtype, problem.v_dim));
  key_marks = arena.take<std::uint8_t>(kTileKeys * problem.v_dim);
  row_marks = arena.take<std::uint8_t>(sizes.rows * problem.v_dim);
  row_slots = arena.take<float>(sizes.regrouped_rows * partial_floats(problem));
  choosers = arena.take<std::int32_t>(sizes.regrouped_rows * problem.selection.count);
  block_ends = arena.take<std::int32_t>(sizes.regrouped_blocks);
  fetch_queue = arena.take<FetchQueue>(1);
}

std::int64_t count_panels(const plan::Problem& problem, const plan::WorkItem& item,
                          std::int64_t panel_rows) {
  const std::int64_t rows = stretch(problem, item);
  return item.rows_at_once() / rows * ceil_div(rows, panel_rows);
}

bool has_consecutive_panels(const plan::Problem& problem, const plan::WorkItem& item) {
  const bool one_head =
      problem.group() == 1 && item.walk == plan::Walk::plain && item.members.empty();
  return (one_head || plan::has_long_panels(problem, item)) &&
         !problem.requests[item.request].placed;
}

std::span<PanelState> start_panels(const Context& context, const plan::WorkItem& item,
                                   const Scratch& scratch) {
  const plan::Problem& problem = context.problem;
  list_queries(problem, item, scratch.queries);
  const std::span panels(scratch.panels, count_panels(problem, item, scratch.panel_rows));
  const bool drops = may_drop_keys(context, item, scratch);
  const PanelCuts cuts(stretch(problem, item), scratch.panel_rows,
                       drops ? 0 : scratch.movable_rows);
  const bool selects = problem.selection.given && item.walk == plan::Walk::plain;
  const bool alone = drops || (selects && problem.selection.heads == problem.heads);
  for (std::int64_t index = 0; index < std::ssize(panels); ++index) {
    PanelState& state = panels[index];
    const Span own = cuts.rows_of(index);
    const Panel panel{scratch.queries + own.begin, static_cast<int>(own.size()),
                      has_consecutive_panels(problem, item), context.selected.map_of(item)};
    start_panel(context, panel, alone ? state : panels[index % cuts.count()], scratch.panel_rows,
                state);
    if (selects && state.mask_owner == &state) {
      state.visibility.select(context.selected);
    }
    state.queries = scratch.packed_queries + index * scratch.query_words;
    state.byte_queries = scratch.byte_queries + index * scratch.byte_query_words;
    state.weighted = scratch.weighted + index * scratch.weighted_words;
  }
  if (drops && !drop_keys(context, panels, scratch) && !context.listing.depends_on_head()) {
    for (std::int64_t index = 0; index < std::ssize(panels); ++index) {
      panels[index].mask_owner = &panels[index % cuts.count()];
    }
  }
  return panels;
}

std::span<PanelState> start_joined(const Context& context, Items items, const Scratch& scratch) {
  const std::span panels(scratch.panels, items.size());
  std::int64_t row = 0;
  for (std::size_t index = 0; index < items.size(); row += items[index++].rows()) {
    PanelState& state = panels[index];
    list_queries(context.problem, items[index], scratch.queries + row);
    const Panel panel{scratch.queries + row, static_cast<int>(items[index].rows()), false,
                      context.selected.map_of(items[index])};
    start_panel(context, panel, panels.front(), panel.rows, state);
    state.queries = scratch.packed_queries + row * round_up(context.problem.qk_dim, kRowPadding);
    state.weighted = scratch.weighted + row * padded_v_dim(context.problem);
  }
  return panels;
}

std::span<PanelState> restart_joined(const Context& context, Items items, const Scratch& scratch) {
  const std::span panels(scratch.panels, items.size());
  for (PanelState& state : panels) {
    start_panel(context, state.panel, panels.front(), state.panel.rows, state);
  }
  return panels;
}

RowList query_rows(const Context& context, const Panel& panel, QueryStarts& starts) {
  const plan::Rows& q = context.arguments.q;
  for (int row = 0; row < panel.rows; ++row) {
    const Query& query = panel.queries[row];
    starts[row] = context.problem.query_row(q, query.request, query.head, query.token);
  }
  return {starts.data(), panel.rows, context.problem.qk_dim, q.dim_stride, q.dtype};
}

void queue_rows(const Context& context, const plan::WorkItem& item, Items next, FetchQueue& queue) {
  const plan::Problem& problem = context.problem;
  if (item.merge < 0) {
    queue_query_rows(problem, item, context.arguments.out, problem.v_dim, queue);
  }
  if (!next.empty()) {
    queue_query_rows(problem, next.front(), context.arguments.q, problem.qk_dim, queue);
  }
}

// The panels that own their masks come first.
TileWalker<PanelState> walk_tiles(const Context& context, const plan::WorkItem& item,
                                  std::span<PanelState> panels, const Scratch& scratch) {
  const auto owns = [](const PanelState& state) { return state.mask_owner == &state; };
  const KeyMap& map = panels.front().panel.keys;
  return {{panels.begin(), std::ranges::find_if_not(panels, owns)},
          map.defined() ? item.keys.intersect({0, map.present.end}) : item.keys,
          item.origin,
          context.mask_mod,
          scratch.mods};
}

}  // namespace flexattn::cpu
