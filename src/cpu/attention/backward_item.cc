#include "cpu/attention/backward_item.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <limits>

#include "core/scalar.h"
#include "cpu/attention/finite_copy.h"

namespace flexattn::cpu {
namespace {

constexpr std::int64_t kMostBlockRows = 128;
constexpr float kInfinite = std::numeric_limits<float>::infinity();

using RowStarts = std::array<const std::byte*, kTileKeys>;

// The extra cache line keeps a kernel's rows out of one cache set.
std::int64_t pitch_for(std::int64_t dim) { return round_up(dim, kRowPadding) + kMostLanes; }

RowList query_rows(const plan::Problem& problem, const plan::Rows& rows, std::int64_t dim,
                   std::int64_t b, std::int64_t head, Span tokens, RowStarts& starts) {
  for (std::int64_t i = 0; i < tokens.size(); ++i) {
    starts[i] = problem.query_row(rows, b, head, tokens.begin + i);
  }
  return {starts.data(), tokens.size(), dim, rows.dim_stride, rows.dtype};
}

Span tokens_of(const Panel& panel) { return Span{0, panel.rows}.shifted(panel.queries[0].token); }

Matrix rows_from(Matrix matrix, std::int64_t row) {
  return {matrix.data + row * matrix.pitch, matrix.pitch};
}

}  // namespace

BackwardSizes::BackwardSizes(const plan::Problem& problem, const BackwardLoops& loops)
    : block_panels(kMostBlockRows / loops.panel_rows),
      strip_panels(kStripBlocks * block_panels),
      qk_pitch(pitch_for(problem.qk_dim)),
      v_pitch(pitch_for(problem.v_dim)),
      tile_words((kTileKeys + kMostLanes) * loops.panel_rows),
      strip_sums(strip_panels * loops.panel_rows * qk_pitch) {}

UnitSums::UnitSums(Arena& arena, const BackwardSizes& sizes, const Unit& unit)
    : keys{arena.take<float>(round_up(unit.keys, kMostLanes) * sizes.qk_pitch), sizes.qk_pitch},
      values{arena.take<float>(round_up(unit.keys, kMostLanes) * sizes.v_pitch), sizes.v_pitch},
      queries(arena.take<float>(std::min(unit.chunks, unit.strips.size()) * sizes.strip_sums)) {}

void compute_deltas(const BackwardContext& context, std::int64_t b, std::int64_t head, Span tokens,
                    float* deltas) {
  const plan::Problem& problem = context.problem;
  const plan::Backward& call = context.call;
  std::array<RowStarts, 2> starts;
  context.loops.dot_rows(
      query_rows(problem, call.d_out, problem.v_dim, b, head, tokens, starts[0]),
      query_rows(problem, call.forward.out, problem.v_dim, b, head, tokens, starts[1]), deltas);
  for (std::int64_t i = 0; call.d_lse.data != nullptr && i < tokens.size(); ++i) {
    deltas[i] -= load_as<float>(problem.query_row(call.d_lse, b, head, tokens.begin + i), 0);
  }
}

BackwardWorker::BackwardWorker(Arena& arena, const BackwardContext& context)
    : context_(context),
      problem_(context.problem),
      call_(context.call),
      loops_(context.loops),
      sizes_(context.sizes),
      scale_(static_cast<float>(context.call.forward.scale)),
      panels_(arena.take<PanelWork>(sizes_.strip_panels)),
      keys_{arena.take<float>(kTileKeys * sizes_.qk_pitch), sizes_.qk_pitch},
      values_{arena.take<float>(kTileKeys * sizes_.v_pitch), sizes_.v_pitch},
      summed_keys_{arena.take<float>((kTileKeys + 1) * sizes_.qk_pitch),
                   (kTileKeys / loops_.depth + 1) * kMostLanes},
      weights_(arena.take<float>(sizes_.block_panels * sizes_.tile_words)),
      gradients_(arena.take<float>(sizes_.block_panels * sizes_.tile_words)),
      spare_tile_(arena.take<float>(sizes_.tile_words)),
      spare_rows_(arena.take<float>(kTileKeys * std::max(sizes_.qk_pitch, sizes_.v_pitch))),
      mod_scratch_(arena.take<std::byte>(context.mod_bytes)) {
  const auto packed_rows = [&](std::int64_t pitch) -> PackedRows {
    const std::int64_t words = pitch * loops_.panel_rows / loops_.depth;
    return {arena.take<float>(sizes_.strip_panels * words),
            arena.take<float>(sizes_.strip_panels * words), pitch, words};
  };
  queries_ = packed_rows(sizes_.qk_pitch);
  d_outs_ = packed_rows(sizes_.v_pitch);
  if (context.mod_backward != nullptr) {
    backward_scratch_.emplace(arena, *context.mod_backward);
  }
}

// The first item to touch a sum clears it, and the last one writes it out.
void BackwardWorker::run(const BackwardItem& item, const UnitSums& sums, Notes& notes) {
  const Unit& unit = context_.schedule.units()[item.unit];
  const Span keys = context_.schedule.keys(item);
  const auto clear = [&](Matrix matrix) {
    std::fill(rows_from(matrix, keys.begin).data,
              rows_from(matrix, round_up(keys.end, kKeyGroup)).data, 0);
  };
  const HeldRegisters registers(loops_.registers);
  kv_head_ = unit.kv_head;
  for (std::int64_t index = item.strips.begin; index < item.strips.end; ++index) {
    const Strip& strip = context_.schedule.strips()[index];
    const auto opens = [&](bool shared) {
      return shared ? index == unit.strips.begin : strip.opens_request;
    };
    const auto closes = [&](bool shared) {
      return shared ? index + 1 == unit.strips.end : strip.closes_request;
    };
    float* query_sums =
        sums.queries + (index - unit.strips.begin) % unit.chunks * sizes_.strip_sums;
    start_panels(strip, false);
    if (item.chunk == 0) {
      std::fill_n(query_sums, panel_count_ * loops_.panel_rows * sizes_.qk_pitch, 0);
    }
    if (opens(call_.shared_k)) {
      clear(sums.keys);
    }
    if (opens(call_.shared_v)) {
      clear(sums.values);
    }
    run_strip(keys.intersect({0, problem_.requests[request_].kv_len}), sums, query_sums, notes);
    if (item.chunk + 1 == unit.chunks) {
      write_queries(query_sums);
    }
    if (closes(call_.shared_k)) {
      write_keys(call_.d_k, sums.keys, keys, problem_.qk_dim, scale_);
    }
    if (closes(call_.shared_v)) {
      write_keys(call_.d_v, sums.values, keys, problem_.v_dim, 1);
    }
  }
}

// Calls `body` with the start of each tile of which some panel sees a key, once it is staged.
template <class Body>
void BackwardWorker::for_tiles(Span keys, const Body& body) {
  TileWalker tiles(std::span(panels_, panel_count_), keys, 0, context_.mask_mod, mod_scratch_);
  while (const KeyTile* tile = tiles.next()) {
    prepare_panels(*tile);
    stage_tile(tile->first, tile->seen);
    body(tile->first);
  }
}

void BackwardWorker::measure(const Strip& strip, std::int64_t kv_head) {
  const HeldRegisters registers(loops_.registers);
  RowSoftmaxes& softmaxes = context_.softmaxes;
  kv_head_ = kv_head;
  start_panels(strip, true);
  for (PanelWork& work : std::span(panels_, panel_count_)) {
    work.measured.fill({});
  }
  for_tiles({0, problem_.requests[request_].kv_len}, [&](std::int64_t first_key) {
    for (std::int64_t index = 0; index < panel_count_; ++index) {
      PanelWork& work = panels_[index];
      if (work.mask.empty()) {
        continue;
      }
      std::array<float, kMostPanelRows> largest;
      std::array<float, kMostPanelRows> sums;
      compute_scores(index, first_key, weights_);
      loops_.sum_weights(work.mask, work.panel.rows, softmaxes.scale(), weights_, largest.data(),
                         sums.data());
      for (int row = 0; row < work.panel.rows; ++row) {
        work.measured[row].add(double{largest[row]} * std::abs(softmaxes.scale()), sums[row]);
      }
    }
  });
  for (const PanelWork& work : std::span(panels_, panel_count_)) {
    for (int row = 0; row < work.panel.rows; ++row) {
      softmaxes.set_measured(work.queries[row], work.measured[row]);
    }
  }
}

void BackwardWorker::run_strip(Span keys, const UnitSums& sums, float* query_sums, Notes& notes) {
  for_tiles(keys, [&](std::int64_t first_key) {
    for (std::int64_t first = 0; first < panel_count_; first += sizes_.block_panels) {
      run_block({first, std::min(first + sizes_.block_panels, panel_count_)}, first_key, sums,
                query_sums, notes);
    }
  });
}

// dQ += dS K, dK += dS^T Q and dV += P^T dO.
void BackwardWorker::run_block(Span panels, std::int64_t first_key, const UnitSums& sums,
                               float* query_sums, Notes& notes) {
  std::array<PanelTerm, kMostBlockRows / 8> key_terms;
  std::array<PanelTerm, kMostBlockRows / 8> value_terms;
  std::size_t count = 0;
  for (std::int64_t index = panels.begin; index < panels.end; ++index) {
    const TileMask& mask = panels_[index].mask;
    const int rows = panels_[index].panel.rows;
    if (mask.empty()) {
      continue;
    }
    float* weights = weights_ + count * sizes_.tile_words;
    float* gradients = gradients_ + count * sizes_.tile_words;
    run_panel(index, first_key, weights, gradients, notes);
    add_spoilt_d_outs(panels_[index], weights, rows_from(sums.values, first_key));
    const float* by_key = gradients;
    if (loops_.make_pairs != nullptr) {
      loops_.make_pairs(mask, rows, weights, nullptr);
      loops_.make_pairs(mask, rows, gradients, spare_tile_);
      by_key = spare_tile_;
    }
    if (call_.d_q.data != nullptr) {
      loops_.add_to_queries(mask, rows, summed_keys_, by_key, problem_.qk_dim,
                            query_sums + index * loops_.panel_rows * sizes_.qk_pitch);
    }
    key_terms[count] = {gradients, queries_.summed + index * queries_.words, rows, mask.pairs()};
    value_terms[count++] = {weights, d_outs_.summed + index * d_outs_.words, rows, mask.pairs()};
  }
  if (count > 0 && call_.d_k.data != nullptr) {
    loops_.add_to_keys({key_terms.data(), count}, queries_.pitch, problem_.qk_dim,
                       rows_from(sums.keys, first_key));
  }
  if (count > 0 && call_.d_v.data != nullptr) {
    loops_.add_to_keys({value_terms.data(), count}, d_outs_.pitch, problem_.v_dim,
                       rows_from(sums.values, first_key));
  }
}

ModTile BackwardWorker::mod_tile(const PanelWork& work, Span keys, std::int64_t first_key,
                                 float* scores) const {
  const std::int64_t pitch = loops_.panel_rows;
  return {work.panel,
          keys.shifted(first_key),
          {scores + keys.begin * pitch, static_cast<std::int32_t>(pitch), 1}};
}

// mod(Q K^T). If the mod's derivatives read its argument, that is left in `spare_tile_`.
void BackwardWorker::compute_scores(std::int64_t index, std::int64_t first_key, float* scores) {
  const PanelWork& work = panels_[index];
  const TileMask& mask = work.mask;
  const std::int64_t pitch = loops_.panel_rows;
  loops_.multiply_keys(mask, work.panel.rows, keys_, queries_.panels + index * queries_.words,
                       problem_.qk_dim, scores);
  for (const Span keys : mask.segments()) {
    if (context_.mod_backward != nullptr && context_.mod_backward->reads_scores()) {
      std::copy_n(scores + keys.begin * pitch, keys.size() * pitch,
                  spare_tile_ + keys.begin * pitch);
    }
    if (context_.score_mod.defined()) {
      context_.score_mod.apply_score(mod_tile(work, keys, first_key, scores),
                                     mask.hides() ? &mask.visible[keys.begin] : nullptr,
                                     mod_scratch_);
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

// P = exp(mod(Q K^T) - lse), and dS = P * (dO V^T - delta), taken back through the mod.
void BackwardWorker::run_panel(std::int64_t index, std::int64_t first_key, float* weights,
                               float* gradients, Notes& notes) {
  const PanelWork& work = panels_[index];
  const TileMask& mask = work.mask;
  const int rows = work.panel.rows;
  compute_scores(index, first_key, weights);
  if (work.has_pivots) {
    subtract_pivots(work, weights);
  }
  loops_.multiply_keys(mask, rows, values_, d_outs_.panels + index * d_outs_.words, problem_.v_dim,
                       gradients);
  loops_.weigh(mask, rows, {work.lse.data(), work.delta.data(), context_.softmaxes.scale()},
               weights, gradients);
  if (context_.mod_backward != nullptr && backward_scratch_) {
    for (const Span keys : mask.segments()) {
      context_.mod_backward->apply(mod_tile(work, keys, first_key, spare_tile_),
                                   gradients + keys.begin * loops_.panel_rows, *backward_scratch_,
                                   notes);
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
      spare_rows_[d] = std::isfinite(value) ? 0 : value;
    }
    for (const Span keys : work.mask.segments()) {
      for (std::int64_t key = keys.begin; key < keys.end; ++key) {
        if (weights[key * loops_.panel_rows + row] != 0) {
          float* to = rows_from(sums, key).data;
          std::transform(to, to + problem_.v_dim, spare_rows_, to, std::plus());
        }
      }
    }
  }
}

void BackwardWorker::start_panels(const Strip& strip, bool only_huge) {
  request_ = strip.request;
  const plan::Request& request = problem_.requests[request_];
  const auto head = static_cast<std::int32_t>(kv_head_ * problem_.group() + strip.member);
  const auto is_huge = [&](const Query& query) { return context_.softmaxes.is_huge(query); };
  panel_count_ = 0;
  for (std::int64_t first = strip.tokens.begin; first < strip.tokens.end;
       first += loops_.panel_rows) {
    PanelWork& work = panels_[panel_count_];
    const auto rows = static_cast<int>(std::min(loops_.panel_rows, strip.tokens.end - first));
    for (int row = 0; row < rows; ++row) {
      work.queries[row] = {strip.request, -1, head, static_cast<std::int32_t>(first + row),
                           problem_.query_position(request, first + row)};
    }
    if (only_huge && std::none_of(work.queries.begin(), work.queries.begin() + rows, is_huge)) {
      continue;
    }
    ++panel_count_;
    work.panel = {work.queries.data(), rows, !request.placed};
    work.packed = false;
    work.visibility.start(problem_, context_.listing, work.panel);
  }
}

void BackwardWorker::prepare_panels(const KeyTile& tile) {
  for (std::int64_t index = 0; index < panel_count_; ++index) {
    PanelWork& work = panels_[index];
    TileMask& mask = work.mask;
    if (mask.empty()) {
      continue;
    }
    if (!work.packed) {
      pack_panel(index);
    }
    // Sums run over the queries too, so empty rows and the lanes past the last row must be hidden.
    if (work.live != all_rows(work.panel) || work.panel.rows % loops_.lanes != 0) {
      for (std::uint64_t& shown :
           std::span(mask.visible).first(round_up(tile.seen.end, kKeyGroup))) {
        shown = mask.hides() ? shown & work.live : work.live;
      }
      mask.hiding = mask.hull();
    }
  }
}

void BackwardWorker::pack_panel(std::int64_t index) {
  PanelWork& work = panels_[index];
  work.packed = true;
  work.has_pivots = false;
  work.live = 0;
  for (int row = 0; row < work.panel.rows; ++row) {
    const RowSoftmax softmax = context_.softmaxes.of(work.queries[row]);
    work.lse[row] = softmax.lse;
    work.pivots[row] = softmax.pivot;
    work.has_pivots = work.has_pivots || softmax.pivot != 0;
    work.live |= static_cast<std::uint64_t>(softmax.lse != -kInfinite) << row;
  }
  compute_deltas(context_, request_, work.queries[0].head, tokens_of(work.panel),
                 work.delta.data());
  pack_rows(work, call_.forward.q, problem_.qk_dim, index, queries_);
  work.spoilt = pack_rows(work, call_.d_out, problem_.v_dim, index, d_outs_);
}

// Returns a bit for each row that is not finite.
std::uint64_t BackwardWorker::pack_rows(const PanelWork& work, const plan::Rows& rows,
                                        std::int64_t dim, std::int64_t index,
                                        const PackedRows& to) const {
  RowStarts starts;
  RowList list = query_rows(problem_, rows, dim, request_, work.queries[0].head,
                            tokens_of(work.panel), starts);
  loops_.pack_panel(list, to.panels + index * to.words);
  const std::uint64_t spoilt = make_finite(list, starts.data());
  loops_.pack_summed_rows(list, {to.summed + index * to.words, to.pitch});
  return spoilt;
}

// Rows that are summed over meet the zeros of hidden pairs, so they must be finite. A pair that
// sees a NaN in Q or K has one in dS already. `starts` are those of `rows`. Returns a bit for each
// of the first 64 rows that changed.
std::uint64_t BackwardWorker::make_finite(RowList& rows, const std::byte** starts) const {
  if (loops_.all_finite(rows)) {
    return 0;
  }
  std::uint64_t changed = 0;
  auto* copy = reinterpret_cast<std::byte*>(spare_rows_);
  for (int row = 0; row < rows.count; ++row, copy += rows.size * size_of(rows.dtype)) {
    if (copy_finite(starts[row], rows.dtype, rows.size, rows.stride, copy) &&
        row < kMostPanelRows) {
      changed |= std::uint64_t{1} << row;
    }
    starts[row] = copy;
  }
  rows.stride = 1;
  return changed;
}

// Keys before the request's first one are hidden and may hold anything, so they repeat it.
void BackwardWorker::stage_tile(std::int64_t first_key, Span seen) const {
  RowStarts starts;
  const auto list = [&](const plan::Rows& rows, std::int64_t dim) {
    for (std::int64_t i = 0; i < seen.size(); ++i) {
      const std::int64_t key =
          std::max(first_key + seen.begin + i, problem_.requests[request_].first_key);
      starts[i] = problem_.key_row(rows, request_, kv_head_, key);
    }
    return RowList{starts.data(), seen.size(), dim, rows.dim_stride, rows.dtype};
  };
  RowList keys = list(call_.forward.k, problem_.qk_dim);
  loops_.pack_keys(keys, rows_from(keys_, seen.begin));
  std::uint64_t pairs = 0;
  for (const PanelWork& work : std::span(panels_, panel_count_)) {
    pairs |= work.mask.pairs();
  }
  make_finite(keys, starts.data());
  loops_.pack_summed_keys(keys, seen.begin, pairs, summed_keys_);
  loops_.pack_keys(list(call_.forward.v, problem_.v_dim), rows_from(values_, seen.begin));
}

void BackwardWorker::write_queries(const float* sums) const {
  const Matrix rows{spare_rows_, sizes_.qk_pitch};
  for (std::int64_t index = 0; call_.d_q.data != nullptr && index < panel_count_; ++index) {
    const PanelWork& work = panels_[index];
    for (int row = 0; row < work.panel.rows; ++row) {
      if (row % loops_.lanes == 0) {
        loops_.unpack_queries(sums + index * loops_.panel_rows * sizes_.qk_pitch + row,
                              problem_.qk_dim, rows);
      }
      const Query& query = work.queries[row];
      loops_.write_row(rows_from(rows, row % loops_.lanes).data, scale_, problem_.qk_dim,
                       call_.d_q.dtype, call_.d_q.dim_stride,
                       problem_.query_row(call_.d_q, request_, query.head, query.token));
    }
  }
}

void BackwardWorker::write_keys(const plan::Rows& rows, Matrix sums, Span keys, std::int64_t dim,
                                float scale) const {
  for (std::int64_t key = keys.begin; rows.data != nullptr && key < keys.end; ++key) {
    loops_.write_row(rows_from(sums, key).data, scale, dim, rows.dtype, rows.dim_stride,
                     problem_.key_row(rows, request_, kv_head_, key));
  }
}

}  // namespace flexattn::cpu
