// Prefill's two products on the vector micro-kernel, for any Format.

#if defined(FLEXATTN_VECTOR_PREFILL_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_VECTOR_PREFILL_INL_H
#undef FLEXATTN_VECTOR_PREFILL_INL_H
#else
#define FLEXATTN_VECTOR_PREFILL_INL_H
#endif

#include "cpu/engines/prefill_packers-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

template <Format F, class Body>
HWY_INLINE void with_vectors(const PanelPart& part, const Body& body) {
  with_constant<kQueryVectors<F>>(part.vectors, body);
}

// The micro-kernel, with pauses for the prefetcher if that has much to fetch.
template <Format F, int kVectors, int kRows = kernel_rows(kVectors)>
class PacedKernel {
 public:
  HWY_INLINE explicit PacedKernel(Prefetcher& ahead)
      : ahead_(ahead),
        pace_(round_up(ahead.turns_in_burst() / (kRows * kVectors) + 1, kLeastPace)) {}

  template <class A, class Side = NoSideJob>
  HWY_INLINE void multiply(Sums<kRows, kVectors>& sums, A a, LaneOperand<typename F::Stored> b,
                           std::int64_t steps, Side&& side = {}) const {
    for (; steps > 0; steps -= pace_) {
      std::int64_t left = std::min(steps, pace_);
      ahead_.template step<kLevel>(left * kRows * kVectors);
      if constexpr (!std::is_same_v<std::remove_cvref_t<Side>, NoSideJob>) {
        for (; left >= kWoven * kVectors && side.has_work(); left -= kWoven * kVectors) {
          side.weigh_pair([&]() FLEXATTN_INLINE { multiply_on<F>(sums, a, b, kWoven); });
        }
      }
      multiply_on<F>(sums, a, b, left);
    }
  }

  // For no more steps than the least pace. It leaves the operands at the step after the last.
  template <class A>
  HWY_INLINE void multiply_at_once(Sums<kRows, kVectors>& sums, A& a,
                                   LaneOperand<typename F::Stored>& b, std::int64_t steps) const {
    ahead_.template step<kLevel>(steps * kRows * kVectors);
    multiply_on<F>(sums, a, b, steps);
  }

 private:
  static constexpr std::int64_t kLeastPace = 16;
  // The steps after each two vectors of a side job. A core does not look far enough ahead to
  // overlap larger pieces.
  static constexpr std::int64_t kWoven = 4;
  // A fetch into L1 is faster on AMD's cores. On Intel's, which widen, it holds up the loads.
  static constexpr CacheLevel kLevel = F::kDepth == 2 ? CacheLevel::l1 : CacheLevel::l2;

  Prefetcher& ahead_;
  std::int64_t pace_;  // The steps between pauses.
};

// Applies the epilogue to the sums of the keys from `key` on, and stores them.
template <std::int64_t kPitch, int kRows, int kVectors>
HWY_INLINE void store_scores(Sums<kRows, kVectors>& sums, const Epilogue& epilogue,
                             std::int64_t key, float* scores) {
  if (epilogue.bias != nullptr) {
    const Floats scale = splat(epilogue.scale);
    const float* bias = epilogue.bias + key * epilogue.bias_step;
    sums.each([&](int row, int v, Floats& sum) FLEXATTN_INLINE {
      sum = hn::MulAdd(sum, scale, load(bias + row * epilogue.bias_step + v * kLanes));
    });
  }
  float* const largest = epilogue.largest;
  sums.each([&](int row, int v, Floats sum)
                FLEXATTN_INLINE { store(sum, scores + row * kPitch + v * kLanes); });
  if (largest != nullptr) {
    unroll<kVectors>([&](auto v) FLEXATTN_INLINE {
      Floats most = sums.at[0][v];
      unroll<kRows - 1>([&](auto row)
                            FLEXATTN_INLINE { most = hn::Max(most, sums.at[row + 1][v]); });
      store(hn::Max(load(largest + v * kLanes), most), largest + v * kLanes);
    });
  }
}

// Some steps of K Q^T. Those after the first are added to the scores.
template <Format F, int kVectors>
HWY_NOINLINE void multiply_chain(const PanelPart& part, Span keys, Span steps,
                                 const Epilogue& epilogue) {
  constexpr int kRows = kernel_rows(kVectors);
  constexpr std::int64_t kPitch = kQueryLanes<F>;
  const PacedKernel<F, kVectors> kernel(part.ahead);
  const std::byte* const* rows = &part.tile.key_rows.starts[keys.begin];
  const auto* queries =
      reinterpret_cast<const typename F::Stored*>(part.queries) + steps.begin * kPitch;
  float* scores = part.scores + keys.begin * kPitch;
  with_side_job<F, kVectors>(part, [&](auto& side) FLEXATTN_INLINE {
    for (std::int64_t key = 0; key < keys.size(); key += kRows, scores += kRows * kPitch) {
      Sums<kRows, kVectors> sums;
      sums.clear();
      kernel.multiply(sums, ListedOperand<kRows>(rows + key, steps.begin), {queries, kPitch},
                      steps.size(), side);
      if (F::kDepth == 1 && steps.begin > 0) {
        sums.each([&](int row, int v, Floats& sum) FLEXATTN_INLINE {
          sum = hn::Add(sum, load(scores + row * kPitch + v * kLanes));
        });
      }
      store_scores<kPitch>(sums, epilogue, key, scores);
    }
  });
}

// K Q^T for quantized keys, whose scales apply to the sums.
template <Format F, int kVectors, bool kBlocks>
HWY_NOINLINE void multiply_codes(const PanelPart& part, Span keys, const Epilogue& epilogue) {
  constexpr int kRows = kernel_rows(kVectors);
  constexpr std::int64_t kPitch = kQueryLanes<F>;
  const PacedKernel<F, kVectors> kernel(part.ahead);
  const std::int64_t steps = kBlocks ? kBlockValues / 2 : steps_per_scale(part.tile.operands);
  const std::int64_t count = kBlocks ? scales_per_key(part.tile.operands) : 1;
  const std::byte* const* rows = &part.tile.key_rows.starts[keys.begin];
  const auto* queries = reinterpret_cast<const typename F::Stored*>(part.queries);
  const float* scales = reinterpret_cast<const float*>(part.tile.room) + keys.begin * count;
  float* scores = part.scores + keys.begin * kPitch;
  for (std::int64_t key = 0; key < keys.size(); key += kRows, scores += kRows * kPitch) {
    ListedOperand<kRows> a(rows + key, 0);
    LaneOperand<typename F::Stored> b{queries, kPitch};
    const float* scale = scales + key * count;
    Sums<kRows, kVectors> sums;
    for (std::int64_t index = 0;; ++index) {
      sums.clear();
      if constexpr (kBlocks) {
        kernel.multiply_at_once(sums, a, b, steps);
      } else {
        kernel.multiply(sums, a, b, steps);
      }
      sums.each([&](int row, int v, Floats& sum) FLEXATTN_INLINE {
        const Floats own = splat(scale[row * count + index]);
        sum = index == 0 ? hn::Mul(sum, own)
                         : hn::MulAdd(sum, own, load(scores + row * kPitch + v * kLanes));
      });
      if (index + 1 == count) {
        break;
      }
      store_scores<kPitch>(sums, {}, key, scores);
    }
    store_scores<kPitch>(sums, epilogue, key, scores);
  }
}

template <Format F>
void multiply_keys(const PanelPart& part, Span keys, const Epilogue& epilogue) {
  const Operands& operands = part.tile.operands;
  const std::int64_t steps = ceil_div(operands.qk_dim, F::kDepth);
  const std::int64_t chain = operands.precision() == DType::bf16 ? steps : kPreciseChain;
  with_vectors<F>(part, [&](auto vectors) FLEXATTN_INLINE {
    if constexpr (F::kDepth == 2) {
      if (scales_per_key(operands) > 0) {
        return has_blocks(operands.keys) ? multiply_codes<F, vectors, true>(part, keys, epilogue)
                                         : multiply_codes<F, vectors, false>(part, keys, epilogue);
      }
    }
    std::int64_t at = 0;
    for (; at + chain < steps; at += chain) {
      multiply_chain<F, vectors>(part, keys, {at, at + chain}, {});
    }
    multiply_chain<F, vectors>(part, keys, {at, steps}, epilogue);
  });
}

// The epilogue, for a product that has left its sums in memory. With kScaled, each key's one scale
// is still to be applied.
template <Format F, bool kScaled = false>
void revisit_scores(const PanelPart& part, Span keys, const Epilogue& given) {
  constexpr std::int64_t kPitch = kQueryLanes<F>;
  const Epilogue epilogue = given;
  const auto* scales = reinterpret_cast<const float*>(part.tile.room);
  if (!kScaled && epilogue.bias == nullptr && epilogue.largest == nullptr) {
    return;
  }
  with_vectors<F>(part, [&](auto vectors) FLEXATTN_INLINE {
    Floats most[vectors.value];
    unroll<vectors>([&](auto v) FLEXATTN_INLINE {
      most[v] = epilogue.largest != nullptr ? load(epilogue.largest + v * kLanes) : splat(0);
    });
    float* scores = part.scores + keys.begin * kPitch;
    for (std::int64_t key = 0; key < keys.size(); ++key, scores += kPitch) {
      unroll<vectors>([&](auto v) FLEXATTN_INLINE {
        Floats score = load(scores + v * kLanes);
        if constexpr (kScaled) {
          score = hn::Mul(score, splat(scales[keys.begin + key]));
        }
        if (epilogue.bias != nullptr) {
          score = hn::MulAdd(score, splat(epilogue.scale),
                             load(epilogue.bias + key * epilogue.bias_step + v * kLanes));
        }
        if (kScaled || epilogue.bias != nullptr) {
          store(score, scores + v * kLanes);
        }
        most[v] = hn::Max(most[v], score);
      });
    }
    if (epilogue.largest != nullptr) {
      unroll<vectors>([&](auto v)
                          FLEXATTN_INLINE { store(most[v], epilogue.largest + v * kLanes); });
    }
  });
}

// Each tile is summed from zero, which keeps the rounding error of long rows small. The last keys
// come first: under a bias such as ALiBi, the first ones alone would give subnormal sums, which are
// slow.
template <Format F, int kVectors, bool kCompensated>
HWY_NOINLINE void multiply_values(const PanelPart& part, const float* rescales,
                                  std::int64_t lost_offset) {
  constexpr int kRows = kernel_rows(kVectors);
  constexpr std::int64_t kPitch = kQueryLanes<F>;
  const PacedKernel<F, kVectors> kernel(part.ahead);
  const std::int64_t v_dim = part.tile.operands.v_dim;
  const std::int64_t strip_step = part.tile.strip_step;
  const std::span<const Span> segments = part.segments;
  const auto* weights = reinterpret_cast<const typename F::Stored*>(part.scores);
  const float* values = part.tile.values;
  float* totals = part.totals;
  with_side_job<F, kVectors>(part, [&](auto& side) FLEXATTN_INLINE {
    for (std::int64_t d = 0; d < v_dim; d += kRows, totals += kRows * kPitch) {
      const float* strip = values + d / kStripWords * strip_step + d % kStripWords;
      Sums<kRows, kVectors> sums;
      sums.clear();
      for (std::size_t left = segments.size(); left > 0; --left) {
        const Span keys = segments[left - 1];
        const std::int64_t last = (keys.end - 1) / F::kDepth;
        kernel.multiply(sums, BroadcastOperand{strip + last * kStripWords, 1, -kStripWords},
                        {weights + last * F::kDepth * kPitch, -F::kDepth * kPitch},
                        ceil_div(keys.size(), F::kDepth), side);
      }
      unroll<kVectors>([&](auto v) FLEXATTN_INLINE {
        const Floats rescale = load(rescales + v * kLanes);
        unroll<kRows>([&](auto row) FLEXATTN_INLINE {
          float* total = totals + row * kPitch + v * kLanes;
          if constexpr (kCompensated) {
            accumulate(sums.at[row][v], rescale, total, total + lost_offset);
          } else {
            accumulate(sums.at[row][v], rescale, total);
          }
        });
      });
    }
  });
}

// Only f32 needs compensated sums.
template <Format F>
void add_values(const PanelPart& part, const float* rescales, std::int64_t lost_offset) {
  with_vectors<F>(part, [&](auto vectors) FLEXATTN_INLINE {
    if (lost_offset != 0) {
      multiply_values<F, vectors, F::kDepth == 1>(part, rescales, lost_offset);
    } else {
      multiply_values<F, vectors, false>(part, rescales, 0);
    }
  });
}

// The micro-kernel reads keys of its own type as they lie.
template <Format F>
void stage_keys(StagedTile& tile) {
  const TileRows& keys = tile.key_rows;
  if (tile.wants_copy || keys.dtype != (F::kDepth == 2 ? DType::bf16 : DType::f32) ||
      keys.stride != 1 || keys.size % F::kDepth != 0) {
    Packers<F>::copy_keys(tile);
  }
}

template <Format F>
inline constexpr ScoreProduct kVectorScores{.panel_rows = kQueryLanes<F>,
                                            .vector_rows = kLanes,
                                            .depth = F::kDepth,
                                            .room_bytes = key_scale_bytes,
                                            .pack_queries = Packers<F>::pack_queries,
                                            .stage = stage_keys<F>,
                                            .finish = multiply_keys<F>};

template <Format F>
inline constexpr ValueProduct kVectorValues{.panel_rows = kQueryLanes<F>,
                                            .depth = F::kDepth,
                                            .takes_side_jobs = F::kDepth == 2,
                                            .stage = Packers<F>::stage_values,
                                            .weigh = Packers<F>::weigh,
                                            .add = add_values<F>,
                                            .write_rows = Packers<F>::write_rows};

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
