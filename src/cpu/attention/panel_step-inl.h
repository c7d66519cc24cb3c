// One step of the online softmax: some queries of a panel against a staged tile.

#if defined(FLEXATTN_PANEL_STEP_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_PANEL_STEP_INL_H
#undef FLEXATTN_PANEL_STEP_INL_H
#else
#define FLEXATTN_PANEL_STEP_INL_H
#endif

#include "cpu/attention/offsets-inl.h"
#include "cpu/attention/value_filter.h"
#include "templates/simd/softmax-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

class PanelStep {
 public:
  // It takes the keys within `reach`.
  HWY_INLINE PanelStep(const Context& context, const Scratch& scratch, const StagedTile& tile,
                       std::int64_t first_key, Prefetcher& ahead, PanelState& state, Span rows,
                       Span reach, const StepKernels& kernels, const float* queries)
      : context_(context),
        kernels_(kernels),
        scratch_(scratch),
        first_key_(first_key),
        state_(state),
        mask_(state.mask_owner->mask),
        first_(static_cast<int>(rows.begin)),
        panel_{state.panel.queries + first_, static_cast<int>(rows.size()), state.panel.consecutive,
               state.panel.keys},
        part_{tile,
              ahead,
              mask_.segments_within(reach, room_),
              static_cast<int>(ceil_div(rows.size(), kLanes)),
              queries + first_,
              scratch.scores + first_,
              state.weighted + first_} {}

  PanelStep(const PanelStep&) = delete;
  PanelStep& operator=(const PanelStep&) = delete;

  // K Q^T, the mods, and the running maximum. Keys whose scores are final as they leave the
  // micro-kernel raise the maximum there.
  HWY_NOINLINE void compute_scores(const ItemOffsets& offsets, SideJob* beside = nullptr) {
    part_.side_job = beside;
    if (kernels_.start != nullptr) {
      kernels_.start(part_);
    }
    for (const Span keys : part_.segments) {
      const Strided bias =
          offsets.in_keys() ? Strided() : context_.score_mod.as_bias(mod_tile(keys), scratch_.mods);
      const bool rewrites = context_.rewrites_scores && bias.data == nullptr;
      const Span changed = rewrites || offsets.in_keys() ? keys : masked_or_overrun(keys);
      const auto finish = [&](Span some, float* largest) FLEXATTN_INLINE {
        if (!some.empty()) {
          const auto row = static_cast<int>(some.begin - keys.begin);
          kernels_.finish(part_, some,
                          {bias.data != nullptr ? &bias.at<float>(row, 0) : nullptr, bias.row_step,
                           static_cast<float>(context_.arguments.scale), largest});
        }
      };
      finish({keys.begin, changed.begin}, &state_.largest[first_]);
      finish(changed, nullptr);
      finish({changed.end, keys.end}, &state_.largest[first_]);
      if (offsets.in_keys()) {
        offsets.add_to_rows(state_, first_, panel_.rows, keys, part_.scores, scratch_.panel_rows);
      }
      if (rewrites) {
        rewrite_scores(keys);
      }
      hide_and_raise_maximum(changed);
    }
  }

  // Whether some score is -inf.
  HWY_NOINLINE bool hides_by_score() const {
    const Span keys = part_.hull();
    const Floats hidden = splat(-kInfinity);
    for (int lane = 0; lane < panel_.rows; lane += kLanes) {
      auto found = hn::FirstN(kF32, 0);
      for (std::int64_t key = keys.begin; key < keys.end; ++key) {
        found =
            hn::Or(found, hn::Eq(load(part_.scores + key * scratch_.panel_rows + lane), hidden));
      }
      if (!hn::AllFalse(kF32,
                        hn::And(found, hn::FirstN(kF32, std::min(panel_.rows - lane, kLanes))))) {
        return true;
      }
    }
    return false;
  }

  // Scores become weights, and what was summed so far learns by how much it must shrink.
  HWY_INLINE void weigh(const ValueFilter* filter) {
    start_weighing(filter);
    finish_weighing();
  }

  // The same in two parts, between which a half of a panel may hand out its side_job().
  HWY_NOINLINE void start_weighing(const ValueFilter* filter) {
    float* shifts = &state_.shift[first_];
    for (int lane = 0; lane < panel_.rows; lane += kLanes) {
      const Floats before = load(shifts + lane);
      const Floats shift =
          next_shift(before, load(&state_.largest[first_ + lane]), context_.shift_slack);
      store(hn::IfThenElse(hn::Eq(before, splat(-kInfinity)), splat(1),
                           Weigher(shift, context_.softmax_scale).weight(before)),
            rescale_ + lane);
      store(shift, shifts + lane);
    }
    weighing_ = {shifts, context_.softmax_scale, context_.exponential(), sums_, fine_sums_};
    if (context_.arguments.dropout.defined()) {
      std::ranges::fill(sums_, 0);
      for (const Span keys : part_.segments) {
        context_.sum_and_drop(mod_tile(keys), weighing_);
      }
      std::ranges::copy(sums_, fine_sums_);
      weighing_.sums = weighing_.fine_sums = unused_;
    }
    for (const Span keys : filter != nullptr ? part_.segments : std::span<const Span>()) {
      filter->note_scores(panel_, keys, part_.scores, scratch_.panel_rows, 1);
    }
  }

  HWY_INLINE SideJob side_job() const {
    std::fill_n(weighing_.sums, kHalfPanel, 0);
    const Span keys = part_.segments.front();
    return {part_.scores,
            {keys.begin, round_down(keys.end, 2)},
            weighing_.shifts,
            weighing_.scale,
            weighing_.sums};
  }

  // The keys before `done` were weighed as a side job.
  HWY_NOINLINE void finish_weighing(std::int64_t done = 0) {
    weighing_.done = done;
    kernels_.weigh(part_, weighing_);
    for (int lane = 0; lane < panel_.rows; lane += kLanes) {
      float* sum = &state_.sum[first_ + lane];
      if (scratch_.lost_offset != 0) {
        accumulate(load(sums_ + lane), load(rescale_ + lane), sum, &state_.sum_lost[first_ + lane]);
      } else {
        accumulate(load(sums_ + lane), load(rescale_ + lane), sum);
      }
    }
    if (context_.wants_lse()) {
      state_.add_to_lse({first_, first_ + panel_.rows}, fine_sums_, context_.softmax_scale);
    }
  }

  HWY_INLINE void add_values(SideJob* beside = nullptr) {
    part_.side_job = beside;
    kernels_.add(part_, rescale_, scratch_.lost_offset);
  }

 private:
  ModTile mod_tile(Span keys) const {
    const auto pitch = static_cast<std::int32_t>(scratch_.panel_rows);
    return {panel_, keys.shifted(first_key_), {part_.scores + keys.begin * pitch, pitch, 1}};
  }

  // The keys of which the mask hides some pairs, or that the micro-kernel overruns.
  Span masked_or_overrun(Span keys) const {
    const std::int64_t whole = round_down(keys.end, kKeyGroup);
    const Span hiding = mask_.hiding.intersect(keys);
    return hiding.empty() ? Span{whole, keys.end}
                          : Span{hiding.begin, whole < keys.end ? keys.end : hiding.end};
  }

  HWY_INLINE void rewrite_scores(Span keys) const {
    const std::uint64_t* visible = mask_.hides() ? &mask_.visible[keys.begin] : nullptr;
    std::array<std::uint64_t, kTileKeys> own;
    if (visible != nullptr && panel_.rows < state_.panel.rows) {
      for (std::int64_t key = 0; key < keys.size(); ++key) {
        own[key] = visible[key] >> first_ & all_rows(panel_);
      }
      visible = own.data();
    }
    context_.rewrite_scores(mod_tile(keys), visible, scratch_.mods);
  }

  HWY_INLINE void hide_and_raise_maximum(Span keys) const {
    const std::int64_t pitch = scratch_.panel_rows;
    const Span hiding = mask_.hiding.intersect(keys);
    for (int lane = 0; lane < panel_.rows && !keys.empty(); lane += kLanes) {
      float* column = part_.scores + lane;
      float* largest = &state_.largest[first_ + lane];
      Floats most = load(largest);
      if (!hiding.empty()) {
        most = column_max(column, pitch, {keys.begin, hiding.begin}, most);
        most = hide(column, pitch, hiding, mask_.visible.data(), first_ + lane, most);
      }
      store(column_max(column, pitch, {hiding.empty() ? keys.begin : hiding.end, keys.end}, most),
            largest);
    }
  }

  const Context& context_;
  const StepKernels& kernels_;
  const Scratch& scratch_;
  const std::int64_t first_key_;
  PanelState& state_;
  const TileMask& mask_;
  const int first_;
  const Panel panel_;  // The rows of this step.
  TileMask::SegmentList room_;
  PanelPart part_;
  Weighing weighing_;
  HWY_ALIGN float rescale_[kMostPanelRows];
  HWY_ALIGN float sums_[kMostPanelRows];
  HWY_ALIGN float fine_sums_[kMostPanelRows];
  HWY_ALIGN float unused_[kMostPanelRows];
};

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
