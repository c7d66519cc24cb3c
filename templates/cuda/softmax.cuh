#pragma once

// From a tile's products to its weights: the scale, the score mod, the mask and the online softmax.

#include "dropout.cuh"

namespace flexattn::cuda::kernel {

// A row's shift moves only once its maximum has risen by this much in base 2. Most tiles then
// rescale nothing, and the rounding errors of rescaling cannot pile up.
inline constexpr float kSlack = kPrecise ? 1.5F : 4;
// Weights are 2^kBoost times too large, which keeps small ones out of f16's subnormal range.
inline constexpr int kBoost = kSame<Element, F16> ? 11 : 0;
// Past this, the rounding of shift * log2_unit would show if it were folded into a multiply-add.
inline constexpr float kMostFoldedShift = 0x1p13F;

// A large mod is called, since 64 copies of it would take minutes to compile.
template <class... At>
__noinline__ mod_ops::Result<float> call_score_mod(const ScoreMod& mod, float score, At... at) {
  const auto result = mod.evaluate(score, at...);
  return {result.value, Config::kScoreFaults ? result.fault : 0};
}

__forceinline__ void scale_by_keys(Scores& scores, const float* scales) {
#pragma unroll
  for (int n = 0; n < kRowScores; ++n) {
    const float scale = scales[column_of(n)];
    scores[element_of(n, 0)] *= scale;
    scores[element_of(n, 1)] *= scale;
  }
}

__forceinline__ void modify(const Context& context, const Item& item, const RowPair& rows,
                            Tile tile, const Visible& visible, Scores& scores) {
  const Launch& launch = context.launch;
  if (ScoreMod::kDefined || launch.scales_first) {
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      scores[i] = __fmul_rn(scores[i], launch.scale);
    }
  }
  const Indexed arguments(scores);  // No copy is made unless a fault depends on the score.
  Faults faults;
  if constexpr (ScoreMod::kDefined) {
#pragma unroll
    for (int i = 0; i < 2 * kRowScores; ++i) {
      float& score = scores[element_of(i / 2, i % 2)];
      const auto result = at_pair<ScoreMod>(
          launch, item, rows[i % 2], i64{tile.key} + column_of(i / 2), [&](auto... at) {
            if constexpr (Config::kSmallScore) {
              return context.score_mod.evaluate(score, at...);
            } else {
              return call_score_mod(context.score_mod, score, at...);
            }
          });
      score = result.value;
      faults.note(i / 2, i % 2, result.fault);
    }
  }
  if (tile.checks != 0) {
#pragma unroll
    for (int i = 0; i < 2 * kRowScores; ++i) {
      const int n = i % kRowScores;
      float& score = scores[element_of(n, i / kRowScores)];
      score = shows(visible, n, i / kRowScores) ? score : -infinity();
    }
  }
  spoil_rows(
      visible.faulty | faults.report_scores(context, item, rows, tile.key, visible, arguments, 1),
      scores);
}

// Adds `term` to `sum`, and leaves the rounding error in `term`.
__forceinline__ void add_carrying(float& sum, float& term) {
  const float rounded = sum + term;
  term = fabsf(rounded) < infinity() ? term - (rounded - sum) : 0;
  sum = rounded;
}

// What the sums of earlier tiles must be multiplied by.
struct Rescaling {
  float factors[2];

  __forceinline__ void apply(Sums& sums) const {
    if (__any_sync(kAllLanes, factors[0] != 1 || factors[1] != 1)) {
#pragma unroll
      for (int i = 0; i < kVWidth / 2; ++i) {
        sums[i] *= factors[i / 2 % 2];
      }
    }
  }
};

// Of the thread's two rows. The maximum passes over a NaN, which reaches the sum instead.
class Softmax {
 public:
  // Turns scores into weights.
  __forceinline__ Rescaling weigh(const Launch& launch, Scores& scores) {
    Rescaling rescaling;
    float bases[2];
    bool coarse[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float top = fold(scores, r, [](float a, float b) { return fmaxf(a, b); });
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 1));
      max_[r] = fmaxf(fmaxf(max_[r], top), __shfl_xor_sync(kAllLanes, top, 2));
      const float rise = (max_[r] - shift_[r]) * launch.log2_unit;
      rescaling.factors[r] = exp2_flushed(rise > kSlack ? -rise : 0);
      shift_[r] = rise > kSlack ? max_[r] : shift_[r];
      bases[r] = shift_[r] == -infinity() ? 0 : shift_[r];
      coarse[r] = kPrecise || fabsf(bases[r] * launch.log2_unit) > kMostFoldedShift;
    }
    if (kPrecise || __any_sync(kAllLanes, coarse[0] || coarse[1])) {
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        scores[i] -= coarse[i / 2 % 2] ? bases[i / 2 % 2] : 0;
      }
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      bases[r] = fmaf(coarse[r] ? 0 : -bases[r], launch.log2_unit, kBoost);
    }
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      scores[i] = exp2_flushed(fmaf(scores[i], launch.log2_unit, bases[i / 2 % 2]));
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float sum = fold(scores, r, [](float a, float b) { return a + b; });
      if constexpr (kPrecise) {
        sum_[r] = __fmul_rn(sum_[r], rescaling.factors[r]);
        carry_[r] = fmaf(carry_[r], rescaling.factors[r], sum);
        add_carrying(sum_[r], carry_[r]);
      } else {
        sum_[r] = fmaf(sum_[r], rescaling.factors[r], sum);
      }
    }
    return rescaling;
  }

  // The whole warp calls this.
  __forceinline__ Totals totals(int r) const {
    float sum = sum_[r] + __shfl_xor_sync(kAllLanes, sum_[r], 1);
    sum += __shfl_xor_sync(kAllLanes, sum, 2);
    return {shift_[r], sum, max_[r]};
  }

  __forceinline__ void begin_epoch() { sum_[0] = sum_[1] = 0; }

 private:
  friend class Archive;

  // In two chains, so that neither waits for its last step.
  template <class Combine>
  static __forceinline__ float fold(const Scores& scores, int r, const Combine& combine) {
    float chains[2] = {scores[2 * r], scores[2 * r + 1]};
#pragma unroll
    for (int n = 2; n < kRowScores; ++n) {
      chains[n % 2] = combine(chains[n % 2], scores[element_of(n, r)]);
    }
    return combine(chains[0], chains[1]);
  }

  float shift_[2] = {-infinity(), -infinity()};
  float max_[2] = {-infinity(), -infinity()};
  float sum_[2] = {};  // Of the thread's own columns.
  float carry_[2] = {};
};

// The sums of earlier epochs. Few rows have any, so they stay in local memory.
class Archive {
 public:
  // Adds an epoch to the kept ones, if there are `any`.
  __forceinline__ void add(const Launch& launch, bool any, const Softmax& softmax,
                           const Sums& sums) {
    if (!any) {
#pragma unroll 1
      for (int i = 0; i < kVWidth / 2 + 2; ++i) {
        kept_[i] = 0;
      }
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float shift = any ? kept_[kShifts + r] : softmax.shift_[r];
      const float factor = shift == softmax.shift_[r]
                               ? 1
                               : exp2_flushed((shift - softmax.shift_[r]) * launch.log2_unit);
      kept_[kShifts + r] = softmax.shift_[r];
      kept_[kWeights + r] = fmaf(kept_[kWeights + r], factor, softmax.sum_[r]);
#pragma unroll
      for (int n = 0; n < kVWidth / 4; ++n) {
        kept_[element_of(n, r)] = fmaf(kept_[element_of(n, r)], factor, sums[element_of(n, r)]);
      }
    }
  }

  // Replaces the last epoch, which has been added, with all of them.
  __forceinline__ void restore(Softmax& softmax, Sums& sums) const {
    softmax.sum_[0] = kept_[kWeights];
    softmax.sum_[1] = kept_[kWeights + 1];
#pragma unroll
    for (int i = 0; i < kVWidth / 2; ++i) {
      sums[i] = kept_[i];
    }
  }

  __forceinline__ volatile float* sums() { return kept_; }

  // A copy that a loop can index, in the memory of an item that is finished.
  __forceinline__ const volatile float* copy(const Sums& sums) {
#pragma unroll
    for (int i = 0; i < kVWidth / 2; ++i) {
      kept_[i] = sums[i];
    }
    return kept_;
  }

 private:
  static constexpr int kWeights = kVWidth / 2;
  static constexpr int kShifts = kWeights + 2;

  volatile float kept_[kShifts + 2];
};

// Weights as the first operand of a product on tensor cores: four registers for each 16 keys.
struct PackedWeights {
  u32 pairs[kKeys / 4];

  __forceinline__ void set(const Scores& weights) {
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      pairs[i] = pack<Element>(weights[2 * i], weights[2 * i + 1]);
    }
  }
};

}  // namespace flexattn::cuda::kernel
