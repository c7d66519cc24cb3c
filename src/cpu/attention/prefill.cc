// The kernel for many rows. Scores are transposed: keys are rows and queries are lanes.

#include <utility>

#include "cpu/attention/kernels.h"
#include "cpu/attention/key_stream.h"

#include "templates/simd/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention/prefill.cc"
#include <hwy/foreach_target.h>
// Only after foreach_target.h.
#include "cpu/attention/finish-inl.h"
#include "cpu/attention/panel_step-inl.h"
#include "templates/simd/pack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {
namespace {

// Halves of a panel run apart if that spares them this many keys.
constexpr std::int64_t kLeastSkipped = 24;

class Prefill {
 public:
  Prefill(const Context& context, const plan::WorkItem& item, const Scratch& scratch,
          ValueFilter* filter)
      : context_(context),
        item_(item),
        scratch_(scratch),
        filter_(filter),
        panels_(start_panels(context, item, scratch)),
        stream_(context, item),
        offsets_(context, item),
        staged_(scratch, context.operands, context.prepared),
        usual_{context.score_product.start, context.score_product.finish,
               context.value_product.weigh, context.value_product.add},
        bytes_(context.bytes.of(item)) {}

  bool run(Items next, bool goes_on) {
    const HeldRegisters for_scores(context_.score_product.registers);
    const HeldRegisters for_values(context_.value_product.registers, for_scores);
    start_rows(goes_on);
    TileWalker tiles = walk_tiles(context_, item_, panels_, scratch_);
    while (const KeyTile* tile = tiles.next()) {
      stage(*tile);
      Prefetcher ahead = fetch_after(*tile, next);
      for (PanelState& state : panels_) {
        if (wants_bytes(state, *tile)) {
          // A panel that was refused once stops asking, as it would be refused often.
          state.on_bytes = has_bytes_ && step_on_bytes(state, *tile, ahead);
          if (state.on_bytes) {
            continue;
          }
        }
        step_as_usual(state, *tile, ahead);
      }
    }
    if (filter_ == nullptr && !has_finite_sums()) {
      return false;
    }
    for (const PanelState& state : panels_) {
      finish(state);
    }
    return true;
  }

 private:
  // The last task may have left these rows' queries packed.
  void start_rows(bool goes_on) const {
    for (PanelState& state : panels_) {
      state.on_bytes = bytes_ != nullptr;
      state.packed = goes_on && !state.on_bytes;
      if (QueryStarts starts; state.on_bytes) {
        bytes_->pack_queries(query_rows(context_, state.panel, starts), staged_,
                             state.byte_queries);
      } else {
        pack_queries(state);
      }
      std::fill_n(state.weighted, scratch_.weighted_words, 0);
      if (offsets_.in_keys()) {
        offsets_.multiply_queries(state);
      }
    }
  }

  void pack_queries(PanelState& state) const {
    if (QueryStarts starts; !std::exchange(state.packed, true)) {
      context_.score_product.pack_queries(query_rows(context_, state.panel, starts), state.queries);
    }
  }

  // Where a mask's edge crosses a wide panel, its halves skip more keys than the whole.
  HWY_INLINE void step_as_usual(PanelState& state, const KeyTile& tile, Prefetcher& ahead) {
    const TileMask& mask = state.mask_owner->mask;
    if (mask.empty()) {
      return;
    }
    pack_queries(state);
    stage_as_usual();
    const auto step_of = [&](Span rows, Span keys) FLEXATTN_INLINE {
      return PanelStep(context_, scratch_, staged_, tile.first, ahead, state, rows, keys, usual_,
                       state.queries);
    };
    const Span rows[] = {{0, kHalfPanel}, {kHalfPanel, state.panel.rows}};
    const std::array keys = mask.hides() ? mask.halves : std::array{mask.hull(), mask.hull()};
    const bool wide = rows[1].size() > kLanes && context_.score_product.cuts_panels;
    if (wide && overlaps_ && !keys[0].empty() && !keys[1].empty()) {
      return overlap(step_of(rows[0], keys[0]), step_of(rows[1], keys[1]));
    }
    const bool apart =
        wide && keys[0].size() + keys[1].size() + kLeastSkipped <= 2 * mask.hull().size();
    for (int half = 0; half < (apart ? 2 : 1); ++half) {
      if (!apart || !keys[half].empty()) {
        PanelStep step =
            apart ? step_of(rows[half], keys[half]) : step_of({0, state.panel.rows}, mask.hull());
        step.compute_scores(offsets_);
        step.weigh(filter_);
        step.add_values();
      }
    }
  }

  // Each half of a panel is weighed during a product of the other.
  HWY_INLINE void overlap(PanelStep first, PanelStep second) const {
    first.compute_scores(offsets_);
    first.start_weighing(filter_);
    SideJob job = first.side_job();
    second.compute_scores(offsets_, &job);
    first.finish_weighing(job.keys.begin);
    second.start_weighing(filter_);
    job = second.side_job();
    first.add_values(&job);
    second.finish_weighing(job.keys.begin);
    second.add_values();
  }

  // False, with nothing done, if the score mod hides a key, which must not shape the others' codes.
  HWY_NOINLINE bool step_on_bytes(PanelState& state, const KeyTile& tile, Prefetcher& ahead) {
    const auto largest = state.largest;
    PanelStep step(context_, scratch_, staged_, tile.first, ahead, state, {0, state.panel.rows},
                   tile.seen, bytes_->step, state.byte_queries);
    step.compute_scores(offsets_);
    if (context_.score_mod.defined() && step.hides_by_score()) {
      state.largest = largest;
      return false;
    }
    step.weigh(filter_);
    step.add_values();
    return true;
  }

  // It must see the whole tile. Only a request's last may be short.
  bool wants_bytes(const PanelState& state, const KeyTile& tile) const {
    const TileMask& mask = state.mask_owner->mask;
    const std::int64_t left = context_.problem.requests[item_.request].kv_len - tile.first;
    return state.on_bytes && mask.segment_count == 1 && !mask.hides() && left >= kTileKeys / 4 &&
           mask.hull() == Span{0, std::min(left, kTileKeys)};
  }

  // Brings the tile into the products' types and layouts. All of the item's panels share the cost.
  void stage(const KeyTile& tile) {
    staged_.seen = tile.seen;
    staged_.pairs = 0;
    for (const PanelState& state : panels_) {
      staged_.pairs |= state.mask_owner->mask.pairs();
    }
    const plan::Rows& k = context_.arguments.k;
    staged_.wants_copy = panels_.size() > 1 &&
                         std::abs(k.token_step) > 2 * bytes_of(k.dtype, context_.problem.qk_dim);
    stream_.locate(Side::values, tile.first, tile.seen, staged_.value_rows);
    stream_.read_scales(Side::values, tile.first, tile.seen, staged_.value_rows);
    if (offsets_.in_values()) {
      offsets_.restore_values(tile.first, tile.seen, staged_.value_rows,
                              reinterpret_cast<float*>(scratch_.finite_values));
    }
    if (filter_ != nullptr) {
      filter_->clean(tile.seen, staged_.value_rows);
    }
    stream_.locate(Side::keys, tile.first, tile.seen, staged_.key_rows);
    stream_.read_scales(Side::keys, tile.first, tile.seen, staged_.key_rows);
    if (offsets_.in_keys()) {
      offsets_.read_marks(tile.first, tile.seen);
    }
    has_usual_ = false;
    has_bytes_ = bytes_ != nullptr &&
                 std::ranges::any_of(panels_, [&](const PanelState& state)
                                                  HWY_ATTR { return wants_bytes(state, tile); }) &&
                 bytes_->stage(staged_);
  }

  HWY_INLINE void stage_as_usual() {
    if (!std::exchange(has_usual_, true)) {
      context_.value_product.stage(staged_);
      context_.score_product.stage(staged_);
    }
  }

  // Spreads what comes after the tile over the tile's multiply-adds.
  Prefetcher fetch_after(const KeyTile& tile, Items next) {
    stream_.queue_next(tile, next, queue_);
    if (tile.next.empty()) {
      queue_rows(context_, item_, next, queue_);
    }
    std::int64_t vectors = 0;
    for (const PanelState& state : panels_) {
      const TileMask& mask = state.mask_owner->mask;
      vectors += mask.empty() ? 0 : mask.hull().size() * ceil_div(state.panel.rows, kLanes);
    }
    const plan::Problem& problem = context_.problem;
    const int depth = has_bytes_ ? 4 : context_.score_product.depth;
    return {queue_, vectors * ceil_div(problem.qk_dim + problem.v_dim, depth)};
  }

  // A value that is not finite spoils its column in all the rows of a product, which takes a panel
  // or half of one. So one row of each half tells.
  bool has_finite_sums() const {
    const std::int64_t pitch = scratch_.panel_rows;
    return std::ranges::all_of(panels_, [&](const PanelState& state) HWY_ATTR {
      Floats totals[4] = {hn::Zero(kF32), hn::Zero(kF32), hn::Zero(kF32), hn::Zero(kF32)};
      for (int row = 0; row < state.panel.rows; row += kHalfPanel) {
        for (std::int64_t d = 0; d < context_.problem.v_dim; d += 4) {
          unroll<4>([&](auto i) FLEXATTN_INLINE {
            totals[i] = hn::Add(totals[i], load(state.weighted + (d + i) * pitch + row));
          });
        }
      }
      return std::isfinite(
          hn::GetLane(hn::Add(hn::Add(totals[0], totals[1]), hn::Add(totals[2], totals[3]))));
    });
  }

  void finish(const PanelState& state) const {
    for (int row = 0; filter_ != nullptr && row < state.panel.rows; ++row) {
      filter_->restore(state.panel.queries[row], state.weighted + row, scratch_.panel_rows);
    }
    const std::int64_t pitch = padded_v_dim(context_.problem);
    for (int first = 0; first < state.panel.rows; first += kLanes) {
      if (item_.merge < 0 && item_.listed.empty()) {
        write_outputs(context_, state, first);
        continue;
      }
      unpack_transposed(state.weighted + first, scratch_.panel_rows, context_.problem.v_dim,
                        scratch_.rows, pitch);
      if (!item_.listed.empty()) {
        add_to_slots(context_, state, first, scratch_.rows, pitch,
                     item_.listed.subspan(state.panel.queries - scratch_.queries + first,
                                          std::min(state.panel.rows - first, kLanes)),
                     scratch_.row_slots);
        continue;
      }
      for (int row = first; row < std::min(first + kLanes, state.panel.rows); ++row) {
        finish_row(context_, item_, state.panel.queries[row],
                   row_state(state, row, scratch_.rows + (row - first) * pitch));
      }
    }
  }

  const Context& context_;
  const plan::WorkItem& item_;
  const Scratch& scratch_;
  ValueFilter* const filter_;
  const std::span<PanelState> panels_;
  const KeyStream stream_;
  ItemOffsets offsets_;
  StagedTile staged_;
  const StepKernels usual_;
  const ByteProducts* const bytes_;
  // A score mod costs more on two halves than the overlap gains.
  const bool overlaps_ = context_.value_product.takes_side_jobs && !context_.rewrites_scores &&
                         context_.operands.keys == DType::bf16 &&
                         context_.operands.values == DType::bf16 &&
                         context_.exponential() == Exponential::coarse;
  bool has_usual_ = false;  // Whether the tile is staged for the usual products,
  bool has_bytes_ = false;  // and for those on bytes.
  FetchQueue& queue_ = *std::construct_at(scratch_.fetch_queue, false);
};

bool prefill(const Context& context, const Task& task, const Scratch& scratch) {
  return Prefill(context, task.items.front(), scratch, task.filter).run(task.next, task.goes_on);
}

}  // namespace

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flexattn::cpu {
RunItems prefill_kernel(Isa isa) { return FLEXATTN_FOR_ISA(isa, prefill); }
}  // namespace flexattn::cpu
#endif
