// How a BackwardWorker brings its queries and keys into the kernels' layouts.

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/scalar.h"
#include "cpu/attention/backward_item.h"
#include "cpu/attention/finite_copy.h"

namespace flexattn::cpu {
namespace {

using RowStarts = std::array<const std::byte*, kTileKeys>;

RowList query_rows(const plan::Problem& problem, const plan::Rows& rows, std::int64_t dim,
                   const Panel& panel, RowStarts& starts) {
  for (int i = 0; i < panel.rows; ++i) {
    const Query& query = panel.queries[i];
    starts[i] = problem.query_row(rows, query.request, query.head, query.token);
  }
  return {starts.data(), panel.rows, dim, rows.dim_stride, rows.dtype};
}

}  // namespace

void compute_deltas(const BackwardContext& context, const Panel& panel, float* deltas) {
  const plan::Problem& problem = context.problem;
  const plan::Backward& call = context.call;
  std::array<RowStarts, 2> starts;
  context.loops.dot_rows(query_rows(problem, call.d_out, problem.v_dim, panel, starts[0]),
                         query_rows(problem, call.forward.out, problem.v_dim, panel, starts[1]),
                         deltas);
  if (call.d_lse.data != nullptr) {
    query_rows(problem, call.d_lse, 1, panel, starts[0]);
    for (int i = 0; i < panel.rows; ++i) {
      deltas[i] -= load_as<float>(starts[0][i], 0);
    }
  }
}

// What is not finite in a row reaches the gradients of all the keys that it sees.
void BackwardWorker::drop_negligible(std::int64_t index) {
  PanelWork& work = scratch_.panels[index];
  const Query& first = work.queries[0];
  const DroppedKeys dropped =
      context_.negligible.find(request_, first.head, first.token, loops_.panel_rows, scratch_.mods);
  if (dropped.empty()) {
    return;
  }
  pack_panel(index);
  bool finite = work.spoilt == 0;
  for (int row = 0; row < work.panel.rows; ++row) {
    finite = finite && std::isfinite(work.lse[row] + work.delta[row] + work.pivots[row]);
  }
  if (finite) {
    work.visibility.drop(dropped);
  }
}

void BackwardWorker::prepare_panels(const KeyTile& tile) {
  for (std::int64_t index = 0; index < panel_count_; ++index) {
    PanelWork& work = scratch_.panels[index];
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
  PanelWork& work = scratch_.panels[index];
  work.packed = true;
  work.has_pivots = false;
  work.live = 0;
  for (int row = 0; row < work.panel.rows; ++row) {
    const RowSoftmax softmax = context_.softmaxes.of(work.queries[row]);
    work.lse[row] = softmax.lse;
    work.pivots[row] = softmax.pivot;
    work.has_pivots = work.has_pivots || softmax.pivot != 0;
    work.live |= static_cast<std::uint64_t>(softmax.lse != -std::numeric_limits<float>::infinity())
                 << row;
  }
  compute_deltas(context_, work.panel, work.delta.data());
  pack_rows(work, call_.forward.q, problem_.qk_dim, index, scratch_.queries);
  work.spoilt = pack_rows(work, call_.d_out, problem_.v_dim, index, scratch_.d_outs);
}

// Returns a bit for each row that is not finite.
std::uint64_t BackwardWorker::pack_rows(const PanelWork& work, const plan::Rows& rows,
                                        std::int64_t dim, std::int64_t index,
                                        const PackedRows& to) const {
  RowStarts starts;
  RowList list = query_rows(problem_, rows, dim, work.panel, starts);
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
  auto* copy = reinterpret_cast<std::byte*>(scratch_.spare_rows);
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
  loops_.pack_keys(keys, rows_from(scratch_.keys, seen.begin));
  std::uint64_t pairs = 0;
  for (const PanelWork& work : std::span(scratch_.panels, panel_count_)) {
    pairs |= work.mask.pairs();
  }
  make_finite(keys, starts.data());
  loops_.pack_summed_keys(keys, seen.begin, pairs, scratch_.summed_keys);
  loops_.pack_keys(list(call_.forward.v, problem_.v_dim), rows_from(scratch_.values, seen.begin));
}

}  // namespace flexattn::cpu
