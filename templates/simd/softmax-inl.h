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
#include "templates/simd/exponential.h"
#include "templates/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

HWY_INLINE Floats column_max(const float* scores, std::int64_t pitch, Span keys, Floats most) {
  Floats partial[4] = {most, most, most, most};
  std::int64_t key = keys.begin;
  for (; key + 4 <= keys.end; key += 4) {
    unroll<4>([&](auto i) FLEXATTN_INLINE {
      partial[i] = hn::Max(partial[i], load(scores + (key + i) * pitch));
    });
  }
  for (; key < keys.end; ++key) {
    partial[0] = hn::Max(partial[0], load(scores + key * pitch));
  }
  return hn::Max(hn::Max(partial[0], partial[1]), hn::Max(partial[2], partial[3]));
}

// In every lane.
HWY_INLINE Floats max_of_lanes(Floats values) {
#if HWY_TARGET == HWY_EMU128
  // Highway's own emulation starts from the lowest finite number, not from -inf.
  values = hn::Max(values, hn::Reverse(kF32, values));
  return hn::Max(values, hn::Reverse2(kF32, values));
#else
  return hn::MaxOfLanes(kF32, values);
#endif
}

// Sets hidden scores to -inf, and returns the column's maximum as above. Bit `first_lane + i` of
// visible[key] is for lane i.
HWY_INLINE Floats hide(float* scores, std::int64_t pitch, Span keys, const std::uint64_t* visible,
                       int first_lane, Floats most) {
  const auto bit = hn::Shl(hn::Set(kU32, 1), hn::Iota(kU32, first_lane % 32));
  const char* words = reinterpret_cast<const char*>(visible) + (first_lane >= 32 ? 4 : 0);
  static_assert(std::endian::native == std::endian::little);
  const auto shown_score = [&](std::int64_t key) FLEXATTN_INLINE {
    const auto shown = hn::TestBit(hn::Set(kU32, load_as<std::uint32_t>(words, 2 * key)), bit);
    float* row = scores + key * pitch;
    const Floats score = hn::IfThenElse(hn::RebindMask(kF32, shown), load(row), splat(-kInfinity));
    store(score, row);
    return score;
  };
  std::int64_t key = keys.begin;
  for (; key + 2 <= keys.end; key += 2) {
    most = hn::Max(most, hn::Max(shown_score(key), shown_score(key + 1)));
  }
  return key < keys.end ? hn::Max(most, shown_score(key)) : most;
}

// The shift for a tile. Every change of it rounds all earlier sums once more. That adds up to too
// much for f32 when scores creep upwards, and costs AMX a pass, so with `slack` it stays until they
// have risen that far.
HWY_INLINE Floats next_shift(Floats shift, Floats largest, float slack) {
  return hn::IfThenElse(hn::Lt(hn::Sub(largest, shift), splat(slack)), shift, largest);
}

HWY_INLINE void accumulate(Floats term, Floats rescale, float* total) {
  store(hn::MulAdd(load(total), rescale, term), total);
}

// The same, with the rounding error carried into the next call, so that the error of a row does not
// grow with its length.
HWY_INLINE void accumulate(Floats term, Floats rescale, float* total, float* lost) {
  const Floats kept = hn::Mul(load(total), rescale);
  const Floats added = hn::MulAdd(load(lost), rescale, term);
  const Floats sum = hn::Add(kept, added);
  const Floats error = hn::Add(hn::Sub(kept, sum), added);
  store(hn::IfThenElseZero(hn::Lt(hn::Abs(error), splat(kInfinity)), error), lost);
  store(sum, total);
}

// An empty row gives zeros, whatever its factor.
HWY_INLINE Floats normalize(const float* total, Floats sum, Floats factor) {
  return hn::IfThenZeroElse(hn::Eq(sum, hn::Zero(kF32)), hn::Mul(load(total), factor));
}

// Calls `body` with the kind as a constant.
template <class Body>
HWY_INLINE void with_exponential(Exponential kind, const Body& body) {
  if (kind == Exponential::fine) {
    body(std::integral_constant<Exponential, Exponential::fine>());
  } else if (kind == Exponential::both) {
    body(std::integral_constant<Exponential, Exponential::both>());
  } else {
    body(std::integral_constant<Exponential, Exponential::coarse>());
  }
}

// Decode has keys as lanes, and weighs this many vectors of them together.
inline constexpr int kWeighed = 4;

// Turns scores into weights, exp((score - shift) * scale). Subtracting first keeps them in
// range, however large the scores are.
struct Weigher {
  Floats shift;
  ScaledExp exp;

  // While a row has seen nothing its largest score is -inf, and -inf - -inf would be NaN.
  HWY_INLINE Weigher(Floats largest, float scale)
      : shift(hn::IfThenZeroElse(hn::Eq(largest, splat(-kInfinity)), largest)), exp(scale) {}

  template <Exponential kExp, ExpForm kForm = ExpForm::by_shifting, int kCount>
  HWY_INLINE void weigh(Floats (&scores)[kCount], Floats* fine_sum = nullptr) const {
    constexpr bool kCoarse = kExp != Exponential::fine;
    constexpr bool kAlsoFine = kExp == Exponential::both;
    unroll<kCount>([&](auto i) FLEXATTN_INLINE { scores[i] = hn::Sub(scores[i], shift); });
#if HWY_TARGET == HWY_AVX3
    if constexpr (kCoarse && kForm != ExpForm::by_shifting) {
      if constexpr (kAlsoFine) {
        Floats fine[kCount];
        unroll<kCount>([&](auto i) FLEXATTN_INLINE { fine[i] = scores[i]; });
        exp.apply<false>(fine);
        unroll<kCount - 1>([&](auto i)
                               FLEXATTN_INLINE { fine[0] = hn::Add(fine[0], fine[i + 1]); });
        *fine_sum = hn::Add(*fine_sum, fine[0]);
      }
      return exp.apply_by_scaling<(kForm == ExpForm::by_scaling)>(scores);
    }
#endif
    exp.apply<kCoarse, kAlsoFine>(scores, fine_sum);
  }

  HWY_INLINE Floats weight(Floats score) const {
    Floats one[] = {score};
    weigh<Exponential::fine>(one);
    return one[0];
  }
};

// Replaces scores by their weights, as the lane operand of the Format F, and adds them to `sum`. A
// pair of bf16 takes the place of its even key. `keys` starts at an even key. With kScaled, what is
// stored is each weight times its key's entry of `scales`.
template <class F, std::int64_t kPitch, Exponential kExp, bool kScaled>
HWY_INLINE Floats weigh_column(float* scores, Span keys, const float* scales, Weigher weigher,
                               Floats sum, Floats* fine_sum) {
  constexpr int kTogether = kSizes.weighed_keys;
  const auto put = [&](float* row, Floats even, Floats odd) FLEXATTN_INLINE {
    sum = hn::Add(sum, hn::Add(even, odd));
    if constexpr (kScaled) {
      even = hn::Mul(even, splat(scales[keys.begin]));
      odd = hn::Mul(odd, splat(scales[keys.begin + 1]));
      scales += 2;
    }
    if constexpr (F::kDepth == 1) {
      store(even, row);
      store(odd, row + kPitch);
    } else {
      store(F::pack_weights(even, odd), row);
    }
  };
  float* row = scores + keys.begin * kPitch;
  std::int64_t left = keys.size();
  for (; left >= kTogether; left -= kTogether, row += kTogether * kPitch) {
    Floats some[kTogether];
    unroll<kTogether>([&](auto i) FLEXATTN_INLINE { some[i] = load(row + i * kPitch); });
    weigher.weigh<kExp, F::kExpForm>(some, fine_sum);
    unroll<kTogether / 2>(
        [&](auto i) FLEXATTN_INLINE { put(row + i * 2 * kPitch, some[2 * i], some[2 * i + 1]); });
  }
  for (; left > 0; left -= 2, row += 2 * kPitch) {
    Floats two[] = {load(row), left > 1 ? load(row + kPitch) : splat(-kInfinity)};
    weigher.weigh<kExp, F::kExpForm>(two, fine_sum);
    put(row, two[0], two[1]);
  }
  return sum;
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
