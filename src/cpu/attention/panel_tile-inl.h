// One step of the online softmax: a panel of queries against a staged tile of keys and values.

#if defined(FLEXATTN_PANEL_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_PANEL_TILE_INL_H
#undef FLEXATTN_PANEL_TILE_INL_H
#else
#define FLEXATTN_PANEL_TILE_INL_H
#endif

#include "cpu/attention/key_stream.h"
#include "cpu/attention/value_filter.h"
#include "cpu/engines/amx_products-inl.h"
#include "cpu/engines/onednn_tiles.h"
#include "templates/simd/pack-inl.h"
#include "templates/simd/softmax-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

// A fetch into L1 is faster on AMD's cores. On Intel's, which have the other formats, it holds up
// the micro-kernel's loads.
template <Format F>
using TileAhead = Prefetcher<F::kDepth == 2 && !kOnAmx<F> ? CacheLevel::l1 : CacheLevel::l2>;

// Halves of a panel run apart if that spares them this many keys.
inline constexpr std::int64_t kLeastSkipped = 24;

// The micro-kernel runs a multiple of this many steps between the prefetcher's.
inline constexpr std::int64_t kLeastPace = 16;

// The multiply-adds of vectors that one of tiles stands for.
inline constexpr std::int64_t kTurnsPerAmxStep = 256;

// The multiply-adds of a key with a vector of queries, in both products: the prefetcher's turns.
template <Format F>
std::int64_t turns_per_key(const plan::Problem& problem) {
  return ceil_div(problem.qk_dim + problem.v_dim, F::kDepth);
}

// What the panels that meet a tile share.
template <Format F>
struct StagedTile {
  const Context& context;
  const Scratch& scratch;
  std::int64_t first_key;
  const KeyRows& keys;
  TileAhead<F> ahead;
  const ValueFilter* filter;
};

// kVectors vectors of a panel, from the row `first` on, against the keys of a tile within `reach`.
template <Format F, int kVectors>
class PanelTile {
 public:
  PanelTile(StagedTile<F>& tile, PanelState& state, int first, Span reach)
      : tile_(tile),
        context_(tile.context),
        scratch_(tile.scratch),
        state_(state),
        mask_(state.mask_owner->mask),
        first_(first),
        pace_(round_up(tile.ahead.turns_in_burst() / (kRows * kVectors) + 1, kLeastPace)),
        segments_(mask_.segments_within(reach, room_)) {
    unroll<kVectors>(
        [&](auto v) FLEXATTN_INLINE { largest_[v] = load(&state.largest[first + v * kLanes]); });
  }

  HWY_NOINLINE void attend() {
    compute_scores();
    if (tile_.filter != nullptr) {
      for (const Span keys : segments_) {
        tile_.filter->note_scores(own_rows(), keys, scratch_.scores, kPitch, 1);
      }
    }
    with_exponential(context_.problem.dtype, context_.wants_lse(),
                     [&](auto kind) FLEXATTN_INLINE { this->template weigh<kind>(); });
    add_values();
  }

 private:
  using Stored = typename F::Stored;
  static constexpr int kRows = kernel_rows(kVectors);
  static constexpr std::int64_t kPitch = kQueryLanes<F>;

  // What the micro-kernel does with its sums while they are in registers.
  struct Epilogue {
    const float* bias = nullptr;  // Of the first key, if they become `sum * scale + bias`.
    std::int64_t bias_step = 0;
    bool raises_maximum = false;
  };

  // K Q^T, the mods, and the running maximum.
  HWY_INLINE void compute_scores() {
    if constexpr (kOnAmx<F>) {
      multiply_keys_on_amx();
    } else if (context_.onednn != nullptr) {
      context_.onednn->multiply_keys(scratch_, state_.queries, mask_);
    }
    for (const Span keys : segments_) {
      const Strided bias = context_.score_mod.as_bias(mod_tile(keys), scratch_.mods);
      const bool rewrites = context_.rewrites_scores && bias.data == nullptr;
      const Span changed = rewrites ? keys : masked_or_overrun(keys);
      const auto multiply = [&](Span some, bool final) FLEXATTN_INLINE {
        if (!some.empty()) {
          const auto row = static_cast<int>(some.begin - keys.begin);
          finish_scores(some, {bias.data != nullptr ? &bias.at<float>(row, 0) : nullptr,
                               bias.row_step, final});
        }
      };
      multiply({keys.begin, changed.begin}, true);
      multiply(changed, false);
      multiply({changed.end, keys.end}, true);
      if (rewrites) {
        rewrite_scores(keys);
      }
      hide_and_raise_maximum(changed);
    }
  }

  // Only the vector micro-kernel has its sums in registers, and so multiplies here.
  HWY_INLINE void finish_scores(Span keys, const Epilogue& epilogue) {
    if constexpr (!kOnAmx<F>) {
      if (context_.onednn == nullptr) {
        return multiply_keys(keys, epilogue);
      }
    }
    if (epilogue.bias != nullptr || epilogue.raises_maximum) {
      revisit_scores(keys, epilogue);
    }
  }

  HWY_INLINE void add_values() {
    if constexpr (kOnAmx<F>) {
      multiply_values_on_amx();
    } else if (context_.onednn != nullptr) {
      add_onednn_product(context_.onednn->multiply_values(scratch_, mask_));
    } else if (scratch_.lost_offset != 0) {
      multiply_values<true>();
    } else {
      multiply_values<false>();
    }
  }

  Panel own_rows() const {
    const Panel& whole = state_.panel;
    return {whole.queries + first_, std::min(whole.rows - first_, kVectors * kLanes),
            whole.consecutive};
  }

  ModTile mod_tile(Span keys) const {
    return {own_rows(),
            keys.shifted(tile_.first_key),
            {scratch_.scores + keys.begin * kPitch, kPitch, 1}};
  }

  // The keys of which the mask hides some pairs, or that the micro-kernel overruns.
  Span masked_or_overrun(Span keys) const {
    const std::int64_t whole = round_down(keys.end, kKeyGroup);
    const Span hiding = mask_.hiding.intersect(keys);
    return hiding.empty() ? Span{whole, keys.end}
                          : Span{hiding.begin, whole < keys.end ? keys.end : hiding.end};
  }

  // scores = K Q^T.
  HWY_INLINE void multiply_keys(Span keys, const Epilogue& last) {
    const std::int64_t steps = ceil_div(context_.problem.qk_dim, F::kDepth);
    const std::int64_t chain = context_.problem.dtype == DType::bf16 ? steps : kPreciseChain;
    std::int64_t at = 0;
    for (; at + chain < steps; at += chain) {
      multiply_chain(keys, {at, at + chain}, {});
    }
    multiply_chain(keys, {at, steps}, last);
  }

  HWY_NOINLINE void multiply_chain(Span keys, Span steps, const Epilogue& epilogue) {
    const std::byte* const* rows = &tile_.keys.starts[keys.begin];
    const auto* queries =
        reinterpret_cast<const Stored*>(state_.queries) + steps.begin * kPitch + first_;
    float* scores = scratch_.scores + keys.begin * kPitch;
    const Floats scale = splat(static_cast<float>(context_.arguments.scale));
    for (std::int64_t key = 0; key < keys.size(); key += kRows, scores += kRows * kPitch) {
      Sums<kRows, kVectors> sums;
      sums.clear();
      multiply_and_fetch(sums, ListedOperand<kRows>(rows + key, steps.begin), {queries, kPitch},
                         steps.size());
      if (F::kDepth == 1 && steps.begin > 0) {
        sums.each([&](int row, int v, Floats& sum) FLEXATTN_INLINE {
          sum = hn::Add(sum, load(scores + row * kPitch + v * kLanes));
        });
      }
      if (epilogue.bias != nullptr) {
        sums.each([&](int row, int v, Floats& sum) FLEXATTN_INLINE {
          sum = hn::MulAdd(sum, scale,
                           load(epilogue.bias + (key + row) * epilogue.bias_step + v * kLanes));
        });
      }
      const bool raises = epilogue.raises_maximum;
      sums.each([&](int row, int v, Floats sum)
                    FLEXATTN_INLINE { store(sum, scores + row * kPitch + v * kLanes); });
      if (raises) {
        raise_maximum(sums);
      }
    }
  }

  // The epilogue, for sums that are in memory.
  HWY_NOINLINE void revisit_scores(Span keys, Epilogue epilogue) {
    const Floats scale = splat(static_cast<float>(context_.arguments.scale));
    Floats most[kVectors];
    unroll<kVectors>([&](auto v) FLEXATTN_INLINE { most[v] = largest_[v]; });
    float* scores = scratch_.scores + keys.begin * kPitch;
    for (std::int64_t key = 0; key < keys.size(); ++key, scores += kPitch) {
      unroll<kVectors>([&](auto v) FLEXATTN_INLINE {
        Floats score = load(scores + v * kLanes);
        if (epilogue.bias != nullptr) {
          score =
              hn::MulAdd(score, scale, load(epilogue.bias + key * epilogue.bias_step + v * kLanes));
          store(score, scores + v * kLanes);
        }
        most[v] = hn::Max(most[v], score);
      });
    }
    if (epilogue.raises_maximum) {
      unroll<kVectors>([&](auto v) FLEXATTN_INLINE { largest_[v] = most[v]; });
    }
  }

  // The micro-kernel, with pauses for the prefetcher if that has much to fetch.
  template <class A>
  HWY_INLINE void multiply_and_fetch(Sums<kRows, kVectors>& sums, A a, LaneOperand<Stored> b,
                                     std::int64_t steps) {
    for (; steps > 0; steps -= pace_) {
      tile_.ahead.step(std::min(steps, pace_) * kRows * kVectors);
      multiply_on<F>(sums, a, b, std::min(steps, pace_));
    }
  }

  HWY_INLINE void raise_maximum(const Sums<kRows, kVectors>& sums) {
    unroll<kVectors>([&](auto v) FLEXATTN_INLINE {
      Floats most = sums.at[0][v];
      unroll<kRows - 1>([&](auto row)
                            FLEXATTN_INLINE { most = hn::Max(most, sums.at[row + 1][v]); });
      auto* largest = reinterpret_cast<float*>(&largest_[v]);
      store(hn::Max(load(largest), most), largest);
    });
  }

  HWY_INLINE void rewrite_scores(Span keys) {
    const std::uint64_t* visible = mask_.hides() ? &mask_.visible[keys.begin] : nullptr;
    std::array<std::uint64_t, kTileKeys> own;
    const ModTile tile = mod_tile(keys);
    if (visible != nullptr && tile.panel.rows < state_.panel.rows) {
      for (std::int64_t key = 0; key < keys.size(); ++key) {
        own[key] = visible[key] >> first_ & all_rows(tile.panel);
      }
      visible = own.data();
    }
    context_.rewrite_scores(tile, visible, scratch_.mods);
  }

  HWY_INLINE void hide_and_raise_maximum(Span keys) {
    const Span hiding = mask_.hiding.intersect(keys);
    for (int v = 0; v < kVectors && !keys.empty(); ++v) {
      float* column = scratch_.scores + v * kLanes;
      Floats most = largest_[v];
      if (!hiding.empty()) {
        most = column_max<F>(column, {keys.begin, hiding.begin}, most);
        most = hide<F>(column, hiding, mask_.visible.data(), first_ + v * kLanes, most);
      }
      largest_[v] =
          column_max<F>(column, {hiding.empty() ? keys.begin : hiding.end, keys.end}, most);
    }
  }

  // Scores become weights, and what was summed so far learns by how much it must shrink.
  template <Exponential kExp>
  HWY_NOINLINE void weigh() {
    float fine_sums[kVectors * kLanes];
    for (int v = 0; v < kVectors; ++v) {
      const int lane = first_ + v * kLanes;
      const Floats before = load(&state_.shift[lane]);
      const Floats shift = next_shift(before, largest_[v], context_.shift_slack);
      const Weigher weigher(shift, context_.softmax_scale);
      Floats sum = hn::Zero(kF32);
      Floats fine_sum = sum;
      for (const Span keys : segments_) {
        sum = weigh_column<F, kExp>(scratch_.scores + v * kLanes, keys, weigher, sum, &fine_sum);
      }
      store(kExp == Exponential::both ? fine_sum : sum, fine_sums + v * kLanes);
      rescale_[v] = weigher.weight(before);
      shrinks_[v] =
          !hn::AllTrue(kF32, hn::Or(hn::Eq(before, shift), hn::Eq(before, splat(-kInfinity))));
      accumulate_either(sum, v, &state_.sum[lane], &state_.sum_lost[lane]);
      store(shift, &state_.shift[lane]);
      store(largest_[v], &state_.largest[lane]);
    }
    if (kExp != Exponential::coarse && context_.wants_lse()) {
      state_.add_to_lse({first_, first_ + own_rows().rows}, fine_sums, context_.softmax_scale);
    }
  }

  HWY_INLINE void accumulate_either(Floats term, int v, float* total, float* lost) {
    if (scratch_.lost_offset != 0) {
      accumulate(term, rescale_[v], total, lost);
    } else {
      accumulate(term, rescale_[v], total);
    }
  }

  // weighted = weighted * rescale + V^T weights. Each tile is summed from zero, which keeps the
  // rounding error of long rows small. The last keys come first: under a bias such as ALiBi, the
  // first ones alone would give subnormal sums, which are slow.
  template <bool kCompensated>
  HWY_NOINLINE void multiply_values() {
    const std::int64_t v_dim = context_.problem.v_dim;
    const std::int64_t lost_offset = scratch_.lost_offset;
    const std::int64_t strip_step = scratch_.strip_step;
    const std::span<const Span> segments = segments_;
    const auto* weights = reinterpret_cast<const Stored*>(scratch_.scores);
    const float* values = scratch_.values;
    float* weighted = state_.weighted + first_;
    for (std::int64_t d = 0; d < v_dim; d += kRows, weighted += kRows * kPitch) {
      const float* strip = values + d / kStripWords * strip_step + d % kStripWords;
      Sums<kRows, kVectors> sums;
      sums.clear();
      for (std::size_t left = segments.size(); left > 0; --left) {
        const Span keys = segments[left - 1];
        const std::int64_t last = (keys.end - 1) / F::kDepth;
        multiply_and_fetch(sums, BroadcastOperand{strip + last * kStripWords, 1, -kStripWords},
                           {weights + last * F::kDepth * kPitch, -F::kDepth * kPitch},
                           ceil_div(keys.size(), F::kDepth));
      }
      unroll<kVectors>([&](auto v) FLEXATTN_INLINE {
        const Floats rescale = load(reinterpret_cast<const float*>(&rescale_[v]));
        unroll<kRows>([&](auto row) FLEXATTN_INLINE {
          float* total = weighted + row * kPitch + v * kLanes;
          if constexpr (kCompensated) {
            accumulate(sums.at[row][v], rescale, total, total + lost_offset);
          } else {
            accumulate(sums.at[row][v], rescale, total);
          }
        });
      });
    }
  }

  // The same, given the product.
  HWY_NOINLINE void add_onednn_product(const float* product) {
    const std::int64_t lost_offset = scratch_.lost_offset;
    const std::int64_t v_dim = context_.problem.v_dim;
    const std::int64_t work = mask_.hull().size() * turns_per_key<F>(context_.problem) / v_dim;
    for (std::int64_t d = 0; d < v_dim; ++d) {
      tile_.ahead.step(work * kVectors);
      unroll<kVectors>([&](auto v) FLEXATTN_INLINE {
        const std::int64_t at = d * kPitch + v * kLanes;
        float* total = state_.weighted + at;
        accumulate_either(load(product + at), v, total, total + lost_offset);
      });
    }
  }

#if FLEXATTN_HAS_NATIVE_BF16
  Span hull() const { return {segments_.front().begin, segments_.back().end}; }

  auto pause() {
    return [&](std::int64_t steps) FLEXATTN_INLINE { tile_.ahead.step(steps * kTurnsPerAmxStep); };
  }

  HWY_NOINLINE void multiply_keys_on_amx() {
    amx_multiply_keys(scratch_.keys, scratch_.key_pitch, hull(), state_.queries + first_,
                      kVectors * kLanes, context_.problem.qk_dim, scratch_.scores, kPitch, pause());
  }

  // The tiles add to the totals as they are, so those shrink in a pass of their own, which the
  // shift's slack makes rare.
  HWY_NOINLINE void multiply_values_on_amx() {
    const std::int64_t v_dim = context_.problem.v_dim;
    float* weighted = state_.weighted + first_;
    for (std::int64_t v = 0; v < kVectors; ++v) {
      clear_other_pairs(amx_window(hull()), TileMask::pairs_of(segments_),
                        scratch_.scores + v * kLanes, 2 * kPitch);
      const Floats rescale = rescale_[v];
      for (std::int64_t d = 0; shrinks_[v] && d < v_dim; ++d) {
        float* total = weighted + d * kPitch + v * kLanes;
        store(hn::Mul(load(total), rescale), total);
      }
    }
    amx_add_values(scratch_.values, scratch_.strip_step, hull(), scratch_.scores, 2 * kPitch,
                   kVectors * kLanes, v_dim, weighted, kPitch, pause());
  }
#else
  void multiply_keys_on_amx();
  void multiply_values_on_amx();
#endif

  StagedTile<F>& tile_;
  const Context& context_;
  const Scratch& scratch_;
  PanelState& state_;
  const TileMask& mask_;
  const int first_;
  const std::int64_t pace_;  // The micro-kernel's steps between pauses.
  TileMask::SegmentList room_;
  const std::span<const Span> segments_;
  Floats largest_[kVectors];
  Floats rescale_[kVectors];
  bool shrinks_[kVectors];  // Whether any lane has earlier sums to rescale.
};

// Where a mask's edge crosses a wide panel, its halves skip more keys than the whole. That changes
// no bit, but for the cases in which the schedule does not cut panels either.
template <Format F>
void attend(StagedTile<F>& tile, PanelState& state) {
  const TileMask& mask = state.mask_owner->mask;
  const auto run = [&](int first, int rows, Span reach) FLEXATTN_INLINE {
    const auto vectors = static_cast<int>(ceil_div(rows, kLanes));
    with_constant<kQueryVectors<F>>(vectors, [&](auto width) FLEXATTN_INLINE {
      PanelTile<F, width>(tile, state, first, reach).attend();
    });
  };
  const int rows = state.panel.rows;
  if (rows > kHalfPanel + kLanes && mask.hides() && tile.context.onednn == nullptr &&
      mask.halves[0].size() + mask.halves[1].size() + kLeastSkipped <= 2 * mask.hull().size()) {
    for (const int half : {0, 1}) {
      if (!mask.halves[half].empty()) {
        run(half * kHalfPanel, std::min(rows - half * kHalfPanel, kHalfPanel), mask.halves[half]);
      }
    }
  } else {
    run(0, rows, mask.hull());
  }
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
