// Elementary functions on vectors. Each handles every input, NaN and infinities included.

#if defined(FLEXATTN_MATH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_MATH_INL_H
#undef FLEXATTN_MATH_INL_H
#else
#define FLEXATTN_MATH_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>

#include <cmath>
#include <limits>
#include <numbers>

#include "templates/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
inline constexpr float kLog2E = std::numbers::log2e_v<float>;

// x = n + fraction, with n whole and |fraction| <= 0.5. For -127 <= x < 127.5; n = -127 gives 0.
struct SplitExponent {
  Floats power;  // 2^n
  Floats fraction;
};

// Adding this rounds to a whole number, and leaves that plus the exponent bias in the low bits.
inline constexpr float kExponentMagic = 0x1.8p23F + 127;

HWY_INLINE Floats power_of_magic(Floats rounded) {
  return as_floats(hn::ShiftLeft<23>(as_ints(rounded)));
}

HWY_INLINE SplitExponent split_exponent(Floats x) {
  const Floats rounded = hn::Add(x, splat(kExponentMagic));
  return {power_of_magic(rounded), hn::Sub(x, hn::Sub(rounded, splat(kExponentMagic)))};
}

// kFactor times the polynomial with these coefficients, lowest first, at each x. The vectors go
// through each stage together, as one's chain of operations is longer than a core looks ahead.
template <int kFactor, int kCount, std::size_t kTerms>
HWY_INLINE void horner(const float (&terms)[kTerms], const Floats (&x)[kCount],
                       Floats (&result)[kCount]) {
  unroll<kCount>([&](auto i) FLEXATTN_INLINE { result[i] = splat(kFactor * terms[kTerms - 1]); });
  unroll<kTerms - 1>([&](auto term) FLEXATTN_INLINE {
    unroll<kCount>([&](auto i) FLEXATTN_INLINE {
      result[i] = in_order(hn::MulAdd(result[i], x[i], splat(kFactor * terms[kTerms - 2 - term])));
    });
  });
}

template <std::size_t kTerms>
HWY_INLINE Floats horner(const float (&terms)[kTerms], Floats x) {
  Floats result[1];
  horner<1>(terms, {x}, result);
  return result[0];
}

// Minimax fits of 2^f on [-0.5, 0.5], exact at 0. The relative error is 1.0e-4 for the coarse one,
// a fortieth of bf16's rounding, and 9.2e-8 for the other.
// NOLINTBEGIN(modernize-use-std-numbers): they are near ln 2, not equal to it.
inline constexpr float kExp2Coarse[] = {1.0F, 0.693282928F, 0.242210969F, 0.0550089309F};
inline constexpr float kExp2[] = {1.0F,          0.693146978F,   0.240222421F,
                                  0.0555073374F, 0.00967151281F, 0.00132647272F};
// On [0, 1], within 8.6e-5.
inline constexpr float kExp2CoarseUp[] = {1.0F, 0.695116818F, 0.227644816F, 0.0770671964F};
// On [-0.5, 0.5] again, (2^f - 1) / f within 1.1e-8.
inline constexpr float kExp2MinusOne[] = {0.693147188F,  0.240226498F,   0.0555035743F,
                                          0.0096182375F, 0.00133907356F, 0.000154035124F};
// NOLINTEND(modernize-use-std-numbers)

// NaN passes through.
HWY_INLINE Floats at_least(Floats low, Floats x) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  return hn::Max(low, x);  // x86 returns the second operand if either is NaN.
#else
  return hn::IfThenElse(hn::Lt(x, low), low, x);
#endif
}

HWY_INLINE Floats at_least(float low, Floats x) { return at_least(splat(low), x); }

// e^(x * scale) for x * scale <= 3 or NaN: softmax weights. Results below about 2^-125 are exactly
// 0, so none is subnormal, which Intel's cores take a hundred times longer to multiply.
class ScaledExp {
 public:
  // `scale` is positive.
  HWY_INLINE explicit ScaledExp(float scale)
      : factor_(splat(scale * kLog2E)), lowest_(splat(-126 / (scale * kLog2E))) {}

  // With kAlsoFine, it adds to `fine_sum` what the results would be without kCoarse.
  template <bool kCoarse, bool kAlsoFine = false, int kCount>
  HWY_INLINE void apply(Floats (&x)[kCount], Floats* fine_sum = nullptr) const {
    const Floats magic = splat(kExponentMagic - 1);  // Half the power, times twice the polynomial.
    Floats rounded[kCount];
    Floats fractions[kCount];
    unroll<kCount>([&](auto i) FLEXATTN_INLINE { x[i] = in_order(at_least(lowest_, x[i])); });
    unroll<kCount>(
        [&](auto i) FLEXATTN_INLINE { rounded[i] = in_order(hn::MulAdd(x[i], factor_, magic)); });
    unroll<kCount>([&](auto i) FLEXATTN_INLINE {
      fractions[i] = in_order(hn::MulAdd(x[i], factor_, hn::Sub(magic, rounded[i])));
    });
    if constexpr (kAlsoFine) {
      horner<2>(kExp2, fractions, x);
      Floats sum = hn::Mul(x[0], power_of_magic(rounded[0]));
      unroll<kCount - 1>([&](auto i) FLEXATTN_INLINE {
        sum = hn::MulAdd(x[i + 1], power_of_magic(rounded[i + 1]), sum);
      });
      *fine_sum = hn::Add(*fine_sum, sum);
    }
    if constexpr (kCoarse) {
      horner<2>(kExp2Coarse, fractions, x);
    } else {
      horner<2>(kExp2, fractions, x);
    }
    unroll<kCount>([&](auto i)
                       FLEXATTN_INLINE { x[i] = hn::Mul(x[i], power_of_magic(rounded[i])); });
  }

#if HWY_TARGET == HWY_AVX3
  // The coarse form in fewer operations. Without kFlushes, results may be subnormal.
  template <bool kFlushes, int kCount>
  HWY_INLINE void apply_by_scaling(Floats (&x)[kCount]) const {
    constexpr int kAboveFloor = _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC;
    Floats fractions[kCount];
    Floats powers[kCount];
    unroll<kCount>([&](auto i) FLEXATTN_INLINE {
      x[i] = hn::Mul(x[i], factor_);
      fractions[i] = Floats{_mm512_reduce_ps(x[i].raw, kAboveFloor)};
    });
    horner<1>(kExp2CoarseUp, fractions, powers);
    unroll<kCount>([&](auto i) FLEXATTN_INLINE {
      const __mmask16 normal =
          kFlushes ? _mm512_cmp_ps_mask(x[i].raw, splat(-125).raw, _CMP_NLT_UQ) : 0xFFFF;
      x[i] = Floats{_mm512_maskz_scalef_ps(normal, powers[i].raw, x[i].raw)};
    });
  }
#endif

 private:
  Floats factor_;
  Floats lowest_;
};

// Unlike hn::Clamp, this passes NaN through on every target.
HWY_INLINE Floats clamp(Floats x, float low, float high) {
  x = at_least(low, x);
  return hn::IfThenElse(hn::Gt(x, splat(high)), splat(high), x);
}

// 2^(n + fraction) for whole n in [-252, 254]. Two factors reach overflow and subnormals.
HWY_INLINE Floats exp2_parts(Floats n, Floats fraction) {
  const Floats half = hn::Floor(hn::Mul(n, splat(0.5F)));
  return hn::Mul(hn::Mul(horner(kExp2, fraction), split_exponent(half).power),
                 split_exponent(hn::Sub(n, half)).power);
}

// Within 3 ulp.
HWY_INLINE Floats exp2(Floats x) {
  x = clamp(x, -200, 200);
  const Floats n = hn::Round(x);
  return exp2_parts(n, hn::Sub(x, n));
}

// Within 3 ulp. hn::Exp is only defined up to 104 and for finite inputs.
HWY_INLINE Floats exp(Floats x) {
  x = clamp(x, -140, 140);
  const Floats n = hn::Round(hn::Mul(x, splat(kLog2E)));
  // ln 2 in two parts, the first so short that its product with n is exact.
  const Floats rest =
      hn::NegMulAdd(n, splat(-2.12194440e-4F), hn::NegMulAdd(n, splat(0.693359375F), x));
  return exp2_parts(n, hn::Mul(rest, splat(kLog2E)));
}

// Within 4 ulp.
HWY_INLINE Floats log(Floats x) {
#if HWY_TARGET == HWY_AVX3
  // A minimax fit of (log(1 + f) - f) / f^2 on [-0.25, 0.5], which leaves a relative error of 4e-8.
  constexpr float kRest[] = {-0.500000596F, 0.333335489F, -0.24993442F,  0.199770778F,
                             -0.16822812F,  0.149839163F, -0.120673642F, 0.0541324392F};
  // Zeros and infinity have a mantissa of 1 and an infinite exponent. Negative numbers have NaN.
  const Floats mantissa{_mm512_getmant_ps(x.raw, _MM_MANT_NORM_p75_1p5, _MM_MANT_SIGN_nan)};
  const Floats exponent =
      hn::Sub(Floats{_mm512_getexp_ps(x.raw)}, Floats{_mm512_getexp_ps(mantissa.raw)});
  const Floats f = hn::Sub(hn::Abs(mantissa), splat(1));
  return hn::MulAdd(exponent, splat(std::numbers::ln2_v<float>),
                    hn::MulAdd(hn::Mul(f, f), horner(kRest, f), f));
#else
  const Floats zero = hn::Zero(kF32);
  const auto ordinary = hn::And(hn::Gt(x, zero), hn::Lt(x, splat(kInfinity)));
  const Floats special = hn::IfThenElse(hn::Eq(x, zero), splat(-kInfinity),
                                        hn::IfThenElse(hn::Lt(x, zero), splat(kNan), x));
  return hn::IfThenElse(ordinary, hn::Log(kF32, x), special);
#endif
}

// Within 4 ulp, near 0 too, where a softcap multiplies the result back up. It is e / (e + 2) with
// e = expm1(2x), in a third of hn::Tanh's operations.
HWY_INLINE Floats tanh(Floats x) {
  const Floats magnitude = hn::Abs(x);
  const Floats capped = hn::IfThenElse(hn::Gt(magnitude, splat(10)), splat(10), magnitude);
  const auto [power, f] = split_exponent(hn::Mul(capped, splat(2 * kLog2E)));
  const Floats small = hn::Mul(f, horner(kExp2MinusOne, f));
  const Floats e = hn::MulAdd(small, power, hn::Sub(power, splat(1)));
  return hn::CopySignToAbs(hn::Div(e, hn::Add(e, splat(2))), x);
}

// Within 4 ulp.
HWY_INLINE Floats sigmoid(Floats x) {
  const Floats e = exp(hn::Neg(hn::Abs(x)));
  return hn::Div(hn::IfThenElse(hn::Lt(x, hn::Zero(kF32)), e, splat(1)), hn::Add(e, splat(1)));
}

// `fast` where `ordinary`, and the scalar function elsewhere. Each lane's result depends on that
// lane alone, which the same-bits rule needs.
template <class Mask>
HWY_INLINE Floats patch_lanes(Mask ordinary, Floats fast, Floats x, Floats y,
                              double (*scalar)(double, double)) {
  if (HWY_LIKELY(hn::AllTrue(kF32, ordinary))) {
    return fast;
  }
  float xs[kLanes];
  float ys[kLanes];
  store(x, xs);
  store(y, ys);
  for (int lane = 0; lane < kLanes; ++lane) {
    xs[lane] = static_cast<float>(scalar(xs[lane], ys[lane]));
  }
  return hn::IfThenElse(ordinary, fast, load(xs));
}

// The absolute error is below 2^-22. Without fused multiply-add, Highway's range reduction loses
// accuracy early.
template <bool kSine>
HWY_INLINE Floats sine_or_cosine(Floats x) {
  const auto ordinary = hn::Lt(hn::Abs(x), splat(HWY_NATIVE_FMA != 0 ? 39000 : 100));
  const Floats safe = hn::IfThenElseZero(ordinary, x);
  return patch_lanes(ordinary, kSine ? hn::Sin(kF32, safe) : hn::Cos(kF32, safe), x, x,
                     kSine ? scalar_sin : scalar_cos);
}

// Within 32 ulp: the error of the logarithm grows with |y ln x|, so large ones take the scalar
// path.
HWY_INLINE Floats pow(Floats x, Floats y) {
  const Floats exponent = hn::Mul(y, log(x));
  return patch_lanes(hn::Lt(hn::Abs(exponent), splat(8)), exp(exponent), x, y, scalar_pow);
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
