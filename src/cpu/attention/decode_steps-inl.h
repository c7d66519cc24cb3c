// The steps that the decode kernel takes on a tile: its two products, and the softmax between them.
// Scores are [row][key]. decode.cc puts the steps in order, and says what they fetch meanwhile.

#if defined(FLEXATTN_DECODE_STEPS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_DECODE_STEPS_INL_H
#undef FLEXATTN_DECODE_STEPS_INL_H
#else
#define FLEXATTN_DECODE_STEPS_INL_H
#endif

#include <utility>

#include "core/isa.h"
#include "cpu/attention/finish-inl.h"
#include "cpu/attention/kernels.h"
#include "cpu/attention/offsets-inl.h"
#include "cpu/attention/value_filter.h"
#include "cpu/engines/decoders.h"
#include "templates/simd/softmax-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {
// Unnamed, so that the compiler knows every caller, and inlines the steps that have only one.
namespace {

// For one item, or several joined ones: each is a panel here, and `index` picks one.
class DecodeSteps {
 protected:
  DecodeSteps(const Context& context, const Task& task, const Scratch& scratch)
      : context_(context),
        items_(task.items),
        scratch_(scratch),
        filter_(task.filter),
        panels_(task.goes_on ? restart_joined(context, items_, scratch)
                             : start_joined(context, items_, scratch)),
        rows_(panels_.front().panel.rows),
        restores_values_(ItemOffsets(context, items_.front()).in_values()),
        decoders_(choose_decoders()),
        v_size_(round_up(context.problem.v_dim, 2 * kLanes)) {
    if (has_scales_) {
      located_.scales.fill(0);  // Whole vectors of them are read.
    }
  }

  // Some rows of one panel's head.
  struct Place {
    Side side;
    Span keys;
    std::size_t index;
  };

  Decoders choose_decoders() const {
    if (rows_ == context_.usual_decoders.rows && !restores_values_) {
      return context_.usual_decoders;
    }
    Operands operands = context_.operands;
    operands.values = restores_values_ ? DType::f32 : operands.values;
    return {operands, rows_};
  }

  // Whether `weigh` leaves copies of the values located.
  bool copies_values() const { return filter_ != nullptr || restores_values_; }

  // A value that is not finite spoils its column in all of a panel's rows, so the first one tells.
  bool has_finite_sums() const {
    Floats total = hn::Zero(kF32);
    for (const PanelState& state : panels_) {
      for (std::int64_t d = 0; d < v_size_; d += 2 * kLanes) {
        total =
            hn::Add(total, hn::Add(load(state.weighted + d), load(state.weighted + d + kLanes)));
      }
    }
    return std::isfinite(hn::GetLane(hn::SumOfLanes(kF32, total)));
  }

  KeyStream stream(std::size_t index) const { return {context_, items_[index]}; }

  float* scores(std::size_t index) const { return scratch_.scores + index * rows_ * kScorePitch; }

  // scores = Q K^T, or weighted += weights V, for the keys of `part` that the panel sees.
  HWY_NOINLINE void multiply(Side side, std::size_t index, Span part) {
    const PanelState& state = panels_[index];
    const TileMask& mask = state.mask_owner->mask;
    part = mask.empty() ? Span{} : part.intersect(mask.hull());
    if (part.empty()) {
      return;
    }
    const bool is_k = side == Side::keys;
    if (is_k || !copies_values()) {
      locate(side, index, part);
    }
    ahead_.turn();
    if (is_k) {
      read_scales(side, index, part);
      ahead_.turn();
      keys_.multiply(part_of(index, part, scratch_.keys), state.queries, state.units.data());
    } else {
      values_.add(part_of(index, part, scratch_.values), state.weighted);
    }
  }

  HWY_INLINE void locate(Side side, std::size_t index, Span part) {
    const Place last = std::exchange(located_place_, {side, part.shifted(tile_.first), index});
    if (last.side != side || last.keys != located_place_.keys || last.index + 1 != index) {
      return stream(index).locate(side, tile_.first, part, located_);
    }
    const std::int64_t step = stream(0).head_step(side);
    for (std::int64_t key = part.begin; key < part.end + TileRows::kPadding; ++key) {
      located_.starts[key] += step;
    }
  }

  HWY_INLINE void read_scales(Side side, std::size_t index, Span part) {
    if (has_scales_) {
      stream(index).read_scales(side, tile_.first, part, located_,
                                by_pages_ && index + 1 < panels_.size());
    }
  }

  DecodePart part_of(std::size_t index, Span keys, float* room) {
    return {located_, panels_[index].mask_owner->mask, keys, rows_, scores(index), room, ahead_};
  }

  // The score mod, then the mask.
  void modify_scores(const PanelState& state, float* lines, Span keys) {
    const TileMask& mask = state.mask_owner->mask;
    if (context_.rewrites_scores) {
      context_.rewrite_scores(
          {state.panel, keys.shifted(tile_.first), {lines + keys.begin, kScorePitch, 1}, true},
          mask.hides() ? &mask.visible[keys.begin] : nullptr, scratch_.mods);
    }
    const Span hiding = keys.intersect(mask.hiding);
    for (std::int64_t key = hiding.begin; key < hiding.end; ++key) {
      for (std::uint64_t hidden = all_rows(state.panel) & ~mask.visible[key]; hidden != 0;
           hidden &= hidden - 1) {
        lines[std::countr_zero(hidden) * kScorePitch + key] = -kInfinity;
      }
    }
  }

  // Scores become weights, in which the values' scales are folded. Vectors lie on the tile's grid,
  // so that the order of the sums does not depend on which keys were skipped.
  HWY_NOINLINE void weigh(std::size_t index) {
    PanelState& state = panels_[index];
    const TileMask& mask = state.mask_owner->mask;
    if (mask.empty()) {
      return;
    }
    if (context_.arguments.k_offsets.defined()) {
      add_offsets(index);
    }
    for (const Span keys : mask.segments()) {
      modify_scores(state, scores(index), keys);
    }
    constexpr int kStride = kWeighed * kLanes;
    const Span whole{round_down(mask.hull().begin, kStride), round_up(mask.hull().end, kStride)};
    for (int row = 0; row < rows_; ++row) {
      for (int turn = 0; turn < row_turns_; ++turn) {
        ahead_.turn();
      }
      float* line = scores(index) + row * kScorePitch;
      std::int64_t done = whole.begin;
      for (const Span keys : mask.segments()) {
        std::fill(line + done, line + keys.begin, -kInfinity);
        done = keys.end;
      }
      std::fill(line + done, line + whole.end, -kInfinity);
      const Floats largest = largest_of(line, whole, splat(state.largest[row]));
      if (!hn::AllTrue(kF32, hn::Eq(largest, splat(state.largest[row])))) {
        raise_shift(state, row, max_of_lanes(largest));
      }
    }
    read_scales(Side::values, index, mask.hull());
    std::array<float, kMostPanelRows> sums;
    std::array<float, kMostPanelRows> fine_sums;
    std::array<float, kMostPanelRows> unused;
    Weighing weighing{state.shift.data(), context_.softmax_scale, context_.exponential(),
                      sums.data(), fine_sums.data()};
    if (context_.arguments.dropout.defined()) {
      const Span keys{round_down(mask.hull().begin, kLanes), mask.hull().end};
      sums.fill(0);
      context_.sum_and_drop({state.panel,
                             keys.shifted(tile_.first),
                             {scores(index) + keys.begin, kScorePitch, 1},
                             true},
                            weighing);
      fine_sums = sums;
      weighing.sums = weighing.fine_sums = unused.data();
    }
    if (copies_values()) {
      copy_values(index);
    }
    values_.weigh(part_of(index, whole, nullptr), weighing, values_.unit);
    for (int row = 0; row < rows_; ++row) {
      state.sum[row] += sums[row];
    }
    if (context_.wants_lse()) {
      state.add_to_lse({0, rows_}, fine_sums.data(), context_.softmax_scale);
    }
  }

  HWY_NOINLINE void add_offsets(std::size_t index) const {
    const TileMask& mask = panels_[index].mask_owner->mask;
    if (ItemOffsets offsets(context_, items_[index]); offsets.in_keys()) {
      offsets.read_marks(tile_.first, mask.hull());
      for (const Span keys : mask.segments()) {
        offsets.add_to_lines(panels_[index], keys, scores(index), kScorePitch);
      }
    }
  }

  // Only for an item that runs alone.
  HWY_NOINLINE void copy_values(std::size_t index) {
    const Span keys = panels_[index].mask_owner->mask.hull();
    stream(index).locate(Side::values, tile_.first, keys, located_);
    if (restores_values_) {
      ItemOffsets(context_, items_[index])
          .restore_values(tile_.first, keys, located_,
                          reinterpret_cast<float*>(scratch_.finite_values));
    }
    if (filter_ != nullptr) {
      filter_->clean(keys, located_);
      filter_->note_scores(panels_[index].panel, keys, scores(index), 1, kScorePitch);
    }
  }

  static HWY_INLINE Floats largest_of(const float* line, Span keys, Floats largest) {
    for (std::int64_t key = keys.begin; key < keys.end; key += std::int64_t{kWeighed} * kLanes) {
      const auto at = [&](std::int64_t i) FLEXATTN_INLINE { return load(line + key + i * kLanes); };
      largest = hn::Max(largest, hn::Max(hn::Max(at(0), at(1)), hn::Max(at(2), at(3))));
    }
    return largest;
  }

  // What was summed so far shrinks with it.
  HWY_INLINE void raise_shift(PanelState& state, int row, Floats largest) const {
    const Floats before = splat(state.shift[row]);
    const Floats shift = next_shift(before, largest, context_.shift_slack);
    state.shift[row] = hn::GetLane(shift);
    if (std::exchange(state.largest[row], hn::GetLane(largest)) == -kInfinity) {
      return;
    }
    const Floats rescale = Weigher(shift, context_.softmax_scale).weight(before);
    state.sum[row] *= hn::GetLane(rescale);
    float* weighted = state.weighted + row * v_size_;
    for (std::int64_t d = 0; d < v_size_; d += kLanes) {
      store(hn::Mul(load(weighted + d), rescale), weighted + d);
    }
  }

  void finish(std::size_t index) const {
    const PanelState& state = panels_[index];
    for (int row = 0; row < rows_; ++row) {
      float* weighted = state.weighted + row * v_size_;
      values_.restore_order(weighted, v_size_);
      if (filter_ != nullptr) {
        filter_->restore(state.panel.queries[row], weighted, 1);
      }
      finish_row(context_, items_[index], state.panel.queries[row],
                 row_state(state, row, weighted));
    }
  }

  const Context& context_;
  const Items items_;
  const Scratch& scratch_;
  ValueFilter* const filter_;
  const std::span<PanelState> panels_;
  const int rows_;  // Of each panel.
  const bool restores_values_;
  const Decoders decoders_;
  const KeyDecoder& keys_ = *decoders_.keys;
  const ValueDecoder& values_ = *decoders_.values;
  const std::int64_t v_size_;
  const bool has_scales_ =
      context_.arguments.k_scales.data != nullptr || context_.arguments.v_scales.data != nullptr;
  const bool by_pages_ = panels_.size() > 1 && !context_.arguments.k.heads_alternate();
  const int row_turns_ = by_pages_ ? 3 : 1;  // The prefetcher's, for finding a row's maximum.
  KeyTile tile_;
  FetchQueue& queue_ = *std::construct_at(scratch_.fetch_queue, prefers_unbroken_streams());
  Prefetcher ahead_{queue_, 1};
  TileRows located_;
  Place located_place_{};
};

}  // namespace
}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
