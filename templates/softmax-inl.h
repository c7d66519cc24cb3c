// The online softmax on a tile whose rows are keys and whose lanes are queries. Each function
// takes one column of vectors, so nothing is reduced across lanes.
//
// A key that is hidden from a query adds an exact zero to that query's sums. So skipping such keys,
// in aligned pairs, leaves the bits of the result as they are.

#if defined(FLEXATTN_SOFTMAX_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_SOFTMAX_INL_H
#undef FLEXATTN_SOFTMAX_INL_H
#else
#define FLEXATTN_SOFTMAX_INL_H
#endif

#include "core/math.h"
#include "templates/gemm-inl.h"
#include "templates/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

HWY_INLINE Floats column_max(const float* scores, Span keys, Floats most) {
  Floats partial[4] = {most, most, most, most};
  std::int64_t key = keys.begin;
  for (; key + 4 <= keys.end; key += 4) {
    unroll<4>([&](auto i) FLEXATTN_INLINE {
      partial[i] = hn::Max(partial[i], load(scores + (key + i) * kPanelLanes));
    });
  }
  for (; key < keys.end; ++key) {
    partial[0] = hn::Max(partial[0], load(scores + key * kPanelLanes));
  }
  return hn::Max(hn::Max(partial[0], partial[1]), hn::Max(partial[2], partial[3]));
}

// Sets hidden scores to -inf. Bit `first_lane + i` of visible[key] is for lane i.
HWY_INLINE void hide(float* scores, Span keys, const std::uint64_t* visible, int first_lane) {
  const auto bit = hn::Shl(hn::Set(kU32, 1), hn::Iota(kU32, first_lane % 32));
  const char* words = reinterpret_cast<const char*>(visible) + (first_lane >= 32 ? 4 : 0);
  static_assert(std::endian::native == std::endian::little);
  for (std::int64_t key = keys.begin; key < keys.end; ++key) {
    const auto shown = hn::TestBit(hn::Set(kU32, load_as<std::uint32_t>(words, 2 * key)), bit);
    float* row = scores + key * kPanelLanes;
    store(hn::IfThenElse(hn::RebindMask(kF32, shown), load(row), splat(-kInfinity)), row);
  }
}

// Turns scores into weights, exp((score - largest) * scale). Subtracting first keeps the largest
// weight at exactly 1, however large the scores are.
struct Weigher {
  Floats shift;
  Floats factor;

  // While a row has seen nothing its largest score is -inf, and -inf - -inf would be NaN.
  HWY_INLINE Weigher(Floats largest, float scale)
      : shift(hn::IfThenZeroElse(hn::Eq(largest, splat(-kInfinity)), largest)),
        factor(splat(scale * kLog2E)) {}

  template <bool kCoarse>
  HWY_INLINE Floats weight(Floats score) const {
    return exp2_weight<kCoarse>(hn::Mul(hn::Sub(score, shift), factor));
  }
};

// Replaces scores by their weights, as F's lane operand, and adds them to `sum`. A pair of bf16
// takes the place of its even key. `keys` starts at an even key.
template <Format F, bool kCoarse>
HWY_INLINE Floats weigh_column(float* scores, Span keys, Weigher weigher, Floats sum) {
  const auto put = [&](float* row, Floats even, Floats odd) FLEXATTN_INLINE {
    sum = hn::Add(sum, hn::Add(even, odd));
    if constexpr (F::kDepth == 1) {
      store(even, row);
      store(odd, row + kPanelLanes);
    } else {
      store(F::pack(even, odd), row);
    }
  };
  float* row = scores + keys.begin * kPanelLanes;
  for (std::int64_t pair = keys.size() / 2; pair > 0; --pair, row += 2 * kPanelLanes) {
    put(row, weigher.weight<kCoarse>(load(row)), weigher.weight<kCoarse>(load(row + kPanelLanes)));
  }
  if (keys.size() % 2 != 0) {
    put(row, weigher.weight<kCoarse>(load(row)), hn::Zero(kF32));
  }
  return sum;
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
