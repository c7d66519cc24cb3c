#include "cpu/attention/backward_item.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <limits>

#include "core/scalar.h"

namespace flexattn::cpu {
namespace {

constexpr float kInfinite = std::numeric_limits<float>::infinity();

void clear_rows(Matrix matrix, Span rows) {
  std::fill(rows_from(matrix, rows.begin).data, rows_from(matrix, rows.end).data, 0);
}

}  // namespace

BackwardWorker::BackwardWorker(const BackwardContext& context, const BackwardScratch& scratch)
    : context_(context),
      problem_(context.problem),
      call_(context.call),
      loops_(context.loops),
      sizes_(context.sizes),
      scratch_(scratch),
      scale_(static_cast<float>(context.call.forward.scale)) {}

// Calls `body` with each tile of which some panel sees a key, once it is staged.
template <class Body>
void BackwardWorker::for_tiles(Span keys, const Body& body) {
  TileWalker tiles(std::span(scratch_.panels, panel_count_),
                   keys.intersect({0, problem_.requests[request_].kv_len}), 0, context_.mask_mod,
                   scratch_.mods);
  while (const KeyTile* tile = tiles.next()) {
    prepare_panels(*tile);
    stage_tile(tile->first, tile->seen);
    body(*tile);
  }
}

// The same for all of a strip's keys, after which it writes the strip's dQ.
template <class Body>
void BackwardWorker::run_strip(const QueryBlock& strip, const Body& body) {
  if (sizes_.regrouped_rows > 0) {
    run_regrouped(strip, body);
    return;
  }
  start_strip(strip, false);
  clear_query_sums();
  for_tiles({0, kMaxPosition}, body);
  for_query_sums(
      [&](const Query& query, const float* sums) { write_query(sums, query.head, query.token); });
}

// A tile comes several times in a row if its queries fill more than one block of panels.
template <class Body>
void BackwardWorker::run_regrouped(const QueryBlock& block, const Body& body) {
  request_ = block.request;
  const Matrix totals{scratch_.regrouped_sums, sizes_.qk_pitch};
  clear_rows(totals, {0, block.tokens.size()});
  for (auto left = list_tile_choices(problem_, context_.selected, block, scratch_.choices);
       !left.empty();) {
    const Span keys = Span{0, kTileKeys}.shifted(round_down(left.front().key, kTileKeys));
    const std::int64_t count = std::min<std::int64_t>(
        std::ranges::lower_bound(left, keys.end, {}, &TileChoice::key) - left.begin(),
        sizes_.block_panels * loops_.panel_rows);
    start_panels(block, count, [&](std::int64_t row) { return left[row].token; }, false);
    clear_query_sums();
    for_tiles(keys, body);
    for_query_sums([&](const Query& query, const float* sums) {
      float* total = rows_from(totals, query.token - block.tokens.begin).data;
      std::transform(total, total + problem_.qk_dim, sums, total, std::plus());
    });
    left = left.subspan(count);
  }
  for (std::int64_t row = 0; call_.d_q.data != nullptr && row < block.tokens.size(); ++row) {
    write_query(rows_from(totals, row).data, block.head, block.tokens.begin + row);
  }
}

void BackwardWorker::run_whole(const SumGroup& group) {
  const HeldRegisters registers(loops_.registers);
  const KeySums& sums = scratch_.own_sums;
  kv_head_ = group.kv_head;
  clear_sums(group, sums);
  Notes none;
  const std::int64_t block_rows = sizes_.block_panels * loops_.panel_rows;
  for (std::int64_t index = group.blocks.begin; index < group.blocks.end;) {
    QueryBlock strip = context_.schedule.blocks()[index];
    const std::int64_t left = strip.tokens.begin / block_rows + 1;
    const std::int64_t count =
        sizes_.regrouped_rows > 0 ? 1 : ceil_div(left, ceil_div(left, kStripBlocks));
    strip.tokens.begin -= (count - 1) * block_rows;
    index += count;
    run_strip(strip, [&](const KeyTile& tile) {
      for (std::int64_t block = count - 1; block >= 0; --block) {
        run_block({block * sizes_.block_panels,
                   std::min((block + 1) * sizes_.block_panels, panel_count_)},
                  tile.first, sums.from(tile.first), none);
      }
    });
  }
  write_sums(group, sums);
}

// The block's share of a tile is summed apart, so that its turn at the group's sums is short.
void BackwardWorker::run_in_order(const BackwardItem& item, const AddOrder& order,
                                  const KeySums& sums, Notes& notes) {
  const HeldRegisters registers(loops_.registers);
  const SumGroup& group = context_.schedule.groups()[item.groups.begin];
  const KeySums& own = scratch_.tile_sums;
  const auto tell = [&](auto event, auto... what) {
    if (context_.observer != nullptr) {
      (context_.observer->*event)(what...);
    }
  };
  kv_head_ = group.kv_head;
  if (item.block == group.blocks.begin && order.wait_for_slot(item.groups.begin)) {
    clear_sums(group, sums);
    order.open(item.groups.begin);
  }
  run_strip(context_.schedule.blocks()[item.block], [&](const KeyTile& tile) {
    const Span rows{round_down(tile.seen.begin, kMostLanes), round_up(tile.seen.end, kKeyGroup)};
    order.pass(item.block, tile.first);
    clear_rows(own.keys, rows);
    clear_rows(own.values, rows);
    run_block({0, panel_count_}, tile.first, own, notes);
    tell(&RunObserver::tile_ready, tile.first);
    if (order.wait_for_tile(item, tile.first)) {
      loops_.add_rows(own.keys, rows, sums.from(tile.first).keys);
      loops_.add_rows(own.values, rows, sums.from(tile.first).values);
    }
    order.pass(item.block, tile.first + (sizes_.regrouped_rows > 0 ? 0 : kTileKeys));
    tell(&RunObserver::tile_added);
  });
  order.pass(item.block, kMaxPosition);
  tell(&RunObserver::item_done, &item - context_.schedule.items().data());
  if (order.finish(item)) {
    write_sums(group, sums);
    order.close(item.groups.begin);
    tell(&RunObserver::group_closed);
  }
}

void BackwardWorker::clear_sums(const SumGroup& group, const KeySums& sums) const {
  const Span rows{0, round_up(group.keys, kKeyGroup)};
  clear_rows(sums.keys, group.first || !call_.goal.shared_k ? rows : Span{});
  clear_rows(sums.values, group.first || !call_.goal.shared_v ? rows : Span{});
}

void BackwardWorker::write_sums(const SumGroup& group, const KeySums& sums) const {
  if (group.last || !call_.goal.shared_k) {
    write_keys(call_.d_k, sums.keys, group.keys, problem_.qk_dim, scale_);
  }
  if (group.last || !call_.goal.shared_v) {
    write_keys(call_.d_v, sums.values, group.keys, problem_.v_dim, 1);
  }
}

void BackwardWorker::clear_query_sums() const {
  std::fill_n(scratch_.query_sums, panel_count_ * loops_.panel_rows * sizes_.qk_pitch, 0);
}

void BackwardWorker::measure(const QueryBlock& block) {
  const HeldRegisters registers(loops_.registers);
  const std::int64_t rows = sizes_.block_panels * loops_.panel_rows;
  for (std::int64_t first = block.tokens.begin; first < block.tokens.end; first += rows) {
    measure_strip({block.request, block.head, block.tokens.intersect({first, first + rows}), {}});
  }
}

void BackwardWorker::measure_strip(const QueryBlock& strip) {
  RowSoftmaxes& softmaxes = context_.softmaxes;
  start_strip(strip, true);
  if (panel_count_ == 0) {
    return;
  }
  kv_head_ = strip.head / problem_.group();
  for (PanelWork& work : std::span(scratch_.panels, panel_count_)) {
    work.measured.fill({});
  }
  for_tiles({0, kMaxPosition}, [&](const KeyTile& tile) {
    for (std::int64_t index = 0; index < panel_count_; ++index) {
      PanelWork& work = scratch_.panels[index];
      if (work.mask.empty()) {
        continue;
      }
      std::array<float, kMostPanelRows> largest;
      std::array<float, kMostPanelRows> sums;
      compute_scores(index, tile.first, scratch_.weights);
      loops_.sum_weights(work.mask, work.panel.rows, softmaxes.scale(), scratch_.weights,
                         largest.data(), sums.data());
      for (int row = 0; row < work.panel.rows; ++row) {
        work.measured[row].add(double{largest[row]} * std::abs(softmaxes.scale()), sums[row]);
      }
    }
  });
  for (const PanelWork& work : std::span(scratch_.panels, panel_count_)) {
    for (int row = 0; row < work.panel.rows; ++row) {
      softmaxes.set_measured(work.queries[row], work.measured[row]);
    }
  }
}

// dQ += dS K, dK += dS^T Q and dV += P^T dO. `sums` are those of the tile.
void BackwardWorker::run_block(Span panels, std::int64_t first_key, const KeySums& sums,
                               Notes& notes) {
  std::array<PanelTerm, kMostBlockRows / 8> key_terms;
  std::array<PanelTerm, kMostBlockRows / 8> value_terms;
  std::size_t count = 0;
  for (std::int64_t index = panels.begin; index < panels.end; ++index) {
    const TileMask& mask = scratch_.panels[index].mask;
    const int rows = scratch_.panels[index].panel.rows;
    if (mask.empty()) {
      continue;
    }
    float* weights = scratch_.weights + count * sizes_.tile_words;
    float* gradients = scratch_.gradients + count * sizes_.tile_words;
    run_panel(index, first_key, weights, gradients, notes);
    add_spoilt_d_outs(scratch_.panels[index], weights, sums.values);
    const float* by_key = gradients;
    if (loops_.make_pairs != nullptr) {
      loops_.make_pairs(mask, rows, weights, nullptr);
      loops_.make_pairs(mask, rows, gradients, scratch_.spare_tile);
      by_key = scratch_.spare_tile;
    }
    if (call_.d_q.data != nullptr) {
      loops_.add_to_queries(mask, rows, scratch_.summed_keys, by_key, problem_.qk_dim,
                            scratch_.query_sums + index * loops_.panel_rows * sizes_.qk_pitch);
    }
    key_terms[count] = {gradients, scratch_.queries.summed + index * scratch_.queries.words, rows,
                        mask.pairs()};
    value_terms[count++] = {weights, scratch_.d_outs.summed + index * scratch_.d_outs.words, rows,
                            mask.pairs()};
  }
  if (count > 0 && call_.d_k.data != nullptr) {
    loops_.add_to_keys({key_terms.data(), count}, scratch_.queries.pitch, problem_.qk_dim,
                       sums.keys);
  }
  if (count > 0 && call_.d_v.data != nullptr) {
    loops_.add_to_keys({value_terms.data(), count}, scratch_.d_outs.pitch, problem_.v_dim,
                       sums.values);
  }
}

ModTile BackwardWorker::mod_tile(const PanelWork& work, Span keys, std::int64_t first_key,
                                 float* scores) const {
  const std::int64_t pitch = loops_.panel_rows;
  return {work.panel,
          keys.shifted(first_key),
          {scores + keys.begin * pitch, static_cast<std::int32_t>(pitch), 1}};
}

// mod(Q K^T). If the mod's derivatives read its argument, that is left in `scratch_.spare_tile`.
void BackwardWorker::compute_scores(std::int64_t index, std::int64_t first_key, float* scores) {
  const PanelWork& work = scratch_.panels[index];
  const TileMask& mask = work.mask;
  const std::int64_t pitch = loops_.panel_rows;
  loops_.multiply_keys(mask, work.panel.rows, scratch_.keys,
                       scratch_.queries.panels + index * scratch_.queries.words, problem_.qk_dim,
                       scores);
  for (const Span keys : mask.segments()) {
    if (context_.mod_backward != nullptr && context_.mod_backward->reads_scores()) {
      std::copy_n(scores + keys.begin * pitch, keys.size() * pitch,
                  scratch_.spare_tile + keys.begin * pitch);
    }
    if (context_.score_mod.defined()) {
      context_.score_mod.apply_score(mod_tile(work, keys, first_key, scores),
                                     mask.hides() ? &mask.visible[keys.begin] : nullptr,
                                     scratch_.mods);
    }
  }
}

// A score that hides its key does so even if the pivot is NaN.
void BackwardWorker::subtract_pivots(const PanelWork& work, float* scores) const {
  const float hiding = context_.softmaxes.scale() < 0 ? kInfinite : -kInfinite;
  for (const Span keys : work.mask.segments()) {
    for (std::int64_t key = keys.begin; key < keys.end; ++key) {
      float* line = scores + key * loops_.panel_rows;
      for (int row = 0; row < work.panel.rows; ++row) {
        const float pivot = work.pivots[row];
        line[row] -= line[row] == hiding ? 0 : pivot;
      }
    }
  }
}

void BackwardWorker::drop(const PanelWork& work, std::int64_t first_key, float* tile) const {
  if (call_.forward.dropout.defined()) {
    for (const Span keys : work.mask.segments()) {
      context_.dropout.scale(problem_, call_.forward.dropout,
                             mod_tile(work, keys, first_key, tile));
    }
  }
}

// P = exp(mod(Q K^T) - lse), and dS = P * (dO V^T - delta), taken back through the mod. Dropout
// applies to dO V^T, and to the P that dV takes.
void BackwardWorker::run_panel(std::int64_t index, std::int64_t first_key, float* weights,
                               float* gradients, Notes& notes) {
  const PanelWork& work = scratch_.panels[index];
  const TileMask& mask = work.mask;
  const int rows = work.panel.rows;
  compute_scores(index, first_key, weights);
  if (work.has_pivots) {
    subtract_pivots(work, weights);
  }
  loops_.multiply_keys(mask, rows, scratch_.values,
                       scratch_.d_outs.panels + index * scratch_.d_outs.words, problem_.v_dim,
                       gradients);
  drop(work, first_key, gradients);
  loops_.weigh(mask, rows, {work.lse.data(), work.delta.data(), context_.softmaxes.scale()},
               weights, gradients);
  drop(work, first_key, weights);
  if (context_.mod_backward != nullptr && scratch_.mod_backward) {
    for (const Span keys : mask.segments()) {
      context_.mod_backward->apply(mod_tile(work, keys, first_key, scratch_.spare_tile),
                                   gradients + keys.begin * loops_.panel_rows,
                                   *scratch_.mod_backward, notes);
    }
  }
}

// Gives the keys that a query sees what make_finite took out of its dO.
void BackwardWorker::add_spoilt_d_outs(const PanelWork& work, const float* weights,
                                       Matrix sums) const {
  const plan::Rows& d_out = call_.d_out;
  for (std::uint64_t left = work.spoilt & work.live; left != 0; left &= left - 1) {
    const int row = std::countr_zero(left);
    const Query& query = work.queries[row];
    const std::byte* given = problem_.query_row(d_out, request_, query.head, query.token);
    for (std::int64_t d = 0; d < problem_.v_dim; ++d) {
      const auto value = static_cast<float>(load_double(given, d_out.dtype, d * d_out.dim_stride));
      scratch_.spare_rows[d] = std::isfinite(value) ? 0 : value;
    }
    for (const Span keys : work.mask.segments()) {
      for (std::int64_t key = keys.begin; key < keys.end; ++key) {
        if (weights[key * loops_.panel_rows + row] != 0) {
          float* to = rows_from(sums, key).data;
          std::transform(to, to + problem_.v_dim, scratch_.spare_rows, to, std::plus());
        }
      }
    }
  }
}

void BackwardWorker::start_strip(const QueryBlock& strip, bool only_huge) {
  start_panels(
      strip, strip.tokens.size(), [&](std::int64_t row) { return strip.tokens.begin + row; },
      only_huge);
}

template <class TokenOf>
void BackwardWorker::start_panels(const QueryBlock& strip, std::int64_t count,
                                  const TokenOf& token_of, bool only_huge) {
  request_ = strip.request;
  const plan::Request& request = problem_.requests[request_];
  const auto is_huge = [&](const Query& query) { return context_.softmaxes.is_huge(query); };
  panel_count_ = 0;
  for (std::int64_t first = 0; first < count; first += loops_.panel_rows) {
    PanelWork& work = scratch_.panels[panel_count_];
    const auto rows = static_cast<int>(std::min(loops_.panel_rows, count - first));
    for (int row = 0; row < rows; ++row) {
      const auto token = static_cast<std::int32_t>(token_of(first + row));
      work.queries[row] = {strip.request, -1, strip.head, token,
                           problem_.query_position(request, token)};
    }
    if (only_huge && std::none_of(work.queries.begin(), work.queries.begin() + rows, is_huge)) {
      continue;
    }
    ++panel_count_;
    work.panel = {work.queries.data(), rows, !request.placed && sizes_.regrouped_rows == 0};
    work.packed = false;
    work.visibility.start(problem_, context_.listing, work.panel);
    if (problem_.selection.given) {
      work.visibility.select(context_.selected);
    }
    drop_negligible(panel_count_ - 1);
  }
}

// Calls `take` with each query of the panels and its row of dQ, if that is wanted.
template <class Take>
void BackwardWorker::for_query_sums(const Take& take) const {
  const float* sums = scratch_.query_sums;
  const Matrix rows{scratch_.spare_rows, sizes_.qk_pitch};
  for (std::int64_t index = 0; call_.d_q.data != nullptr && index < panel_count_; ++index) {
    const PanelWork& work = scratch_.panels[index];
    for (int row = 0; row < work.panel.rows; ++row) {
      if (row % loops_.lanes == 0) {
        loops_.unpack_queries(sums + index * loops_.panel_rows * sizes_.qk_pitch + row,
                              problem_.qk_dim, rows);
      }
      take(work.queries[row], rows_from(rows, row % loops_.lanes).data);
    }
  }
}

void BackwardWorker::write_query(const float* sums, std::int64_t head, std::int64_t token) const {
  loops_.write_row(sums, scale_, problem_.qk_dim, call_.d_q.dtype, call_.d_q.dim_stride,
                   problem_.query_row(call_.d_q, request_, head, token));
}

void BackwardWorker::write_keys(const plan::Rows& rows, Matrix sums, std::int64_t keys,
                                std::int64_t dim, float scale) const {
  for (std::int64_t key = 0; rows.data != nullptr && key < keys; ++key) {
    loops_.write_row(rows_from(sums, key).data, scale, dim, rows.dtype, rows.dim_stride,
                     problem_.key_row(rows, request_, kv_head_, key));
  }
}

}  // namespace flexattn::cpu
