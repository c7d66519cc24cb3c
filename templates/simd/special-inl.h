// The functions that only mods use. Each handles every input, and is within 8 ulp unless it says
// otherwise.

#if defined(FLEXATTN_SPECIAL_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_SPECIAL_INL_H
#undef FLEXATTN_SPECIAL_INL_H
#else
#define FLEXATTN_SPECIAL_INL_H
#endif

#include "templates/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

// Minimax fits, within 1.5e-7: of erf(x) / x in x^2 on [0, 1], and of erfc(x) e^(x^2) / t in
// t = 2 / (2 + x) for x up to 10.5.
// NOLINTBEGIN(modernize-use-std-numbers)
inline constexpr float kErf[] = {1.12837911F,    -0.37612626F,     0.112835854F,   -0.026853811F,
                                 0.00518832635F, -0.000801018032F, 7.85381199e-05F};
inline constexpr float kErfc[] = {0.282085568F,  0.282390058F,   0.242996708F,
                                  0.203109384F,  -0.0276216418F, 0.279509217F,
                                  -0.488457203F, 0.285180688F,   -0.0591928177F};
// NOLINTEND(modernize-use-std-numbers)

// `function` of x where `inside`, and elsewhere `otherwise`. It is never given those others.
template <class Mask, class Function>
HWY_INLINE Floats where_defined(Mask inside, Floats x, Floats otherwise, const Function& function) {
  return hn::IfThenElse(inside, function(hn::IfThenElse(inside, x, splat(1))), otherwise);
}

HWY_INLINE auto is_within(Floats x, float limit) { return hn::Le(hn::Abs(x), splat(limit)); }

inline Floats tan(Floats x) { return hn::Div(sine_or_cosine<true>(x), sine_or_cosine<false>(x)); }

inline Floats asin(Floats x) {
  return where_defined(is_within(x, 1), x, splat(kNan),
                       [](Floats safe) FLEXATTN_INLINE { return hn::Asin(kF32, safe); });
}

inline Floats acos(Floats x) {
  return where_defined(is_within(x, 1), x, splat(kNan),
                       [](Floats safe) FLEXATTN_INLINE { return hn::Acos(kF32, safe); });
}

inline Floats atan(Floats x) {
  return where_defined(hn::Eq(x, x), clamp(x, -1e30F, 1e30F), x,
                       [](Floats safe) FLEXATTN_INLINE { return hn::Atan(kF32, safe); });
}

// The smaller of two magnitudes over the larger. Equal ones give 1, but zeros 0.
HWY_INLINE Floats lesser_ratio(Floats a, Floats b) {
  const auto swapped = hn::Lt(a, b);
  const Floats ratio = hn::Div(hn::IfThenElse(swapped, a, b), hn::IfThenElse(swapped, b, a));
  return hn::IfThenElse(hn::Eq(a, b), hn::IfThenZeroElse(hn::Eq(a, splat(0)), splat(1)), ratio);
}

inline Floats atan2(Floats y, Floats x) {
  constexpr float kPi = std::numbers::pi_v<float>;
  Floats angle = atan(lesser_ratio(hn::Abs(y), hn::Abs(x)));
  angle = hn::IfThenElse(hn::Lt(hn::Abs(x), hn::Abs(y)), hn::Sub(splat(kPi / 2), angle), angle);
  const auto behind = hn::RebindMask(kF32, hn::Lt(as_ints(x), hn::Zero(kI32)));
  return hn::CopySign(hn::IfThenElse(behind, hn::Sub(splat(kPi), angle), angle), y);
}

inline Floats hypot(Floats x, Floats y) {
  const Floats ratio = lesser_ratio(hn::Abs(x), hn::Abs(y));
  const Floats length =
      hn::Mul(hn::Max(hn::Abs(x), hn::Abs(y)), hn::Sqrt(hn::MulAdd(ratio, ratio, splat(1))));
  return hn::IfThenElse(hn::Or(hn::IsInf(x), hn::IsInf(y)), splat(kInfinity), length);
}

// The quotient makes up for what 1 + x loses.
inline Floats log1p(Floats x) {
  const Floats sum = hn::Add(x, splat(1));
  const Floats result = hn::Mul(log(sum), hn::Div(x, hn::Sub(sum, splat(1))));
  return hn::IfThenElse(hn::Or(hn::Eq(sum, splat(1)), hn::Eq(x, splat(kInfinity))), x, result);
}

inline Floats expm1(Floats x) {
  const Floats f = hn::Mul(x, splat(kLog2E));
  return hn::IfThenElse(is_within(f, 0.5F), hn::Mul(f, horner(kExp2MinusOne, f)),
                        hn::Sub(exp(x), splat(1)));
}

// e^|x| / 2, which is finite a little further than e^|x|.
HWY_INLINE Floats half_exp(Floats x) {
  const Floats root = exp(hn::Mul(hn::Abs(x), splat(0.5F)));
  return hn::Mul(hn::Mul(root, splat(0.5F)), root);
}

inline Floats cosh(Floats x) {
  const Floats half = half_exp(x);
  return hn::Add(half, hn::Div(splat(0.25F), half));
}

inline Floats sinh(Floats x) {
  const Floats e = expm1(hn::Abs(x));
  const Floats small = hn::Mul(hn::Add(e, hn::Div(e, hn::Add(e, splat(1)))), splat(0.5F));
  return hn::CopySign(hn::IfThenElse(is_within(x, 20), small, half_exp(x)), x);
}

// log(1 + `rest`), where that is about log(2 x) for an x so large that `rest` has overflowed.
HWY_INLINE Floats area(Floats x, Floats rest) {
  const auto huge = hn::Gt(x, splat(1e9F));
  return hn::Add(log1p(hn::IfThenElse(huge, x, rest)),
                 hn::IfThenElseZero(huge, splat(std::numbers::ln2_v<float>)));
}

inline Floats asinh(Floats x) {
  const Floats size = hn::Abs(x);
  const Floats square = hn::Mul(x, x);
  const Floats root = hn::Sqrt(hn::Add(square, splat(1)));
  return hn::CopySign(area(size, hn::Add(size, hn::Div(square, hn::Add(root, splat(1))))), x);
}

inline Floats acosh(Floats x) {
  const Floats above = hn::Sub(x, splat(1));
  const Floats rest = hn::Add(above, hn::Sqrt(hn::Mul(above, hn::Add(x, splat(1)))));
  return hn::IfThenElse(hn::Lt(x, splat(1)), splat(kNan), area(x, rest));
}

inline Floats atanh(Floats x) {
  const Floats size = hn::Abs(x);
  const Floats twice = log1p(hn::Div(hn::Add(size, size), hn::Sub(splat(1), size)));
  return hn::IfThenElse(is_within(x, 1), hn::CopySign(hn::Mul(twice, splat(0.5F)), x), splat(kNan));
}

// The error of x^2 is put back, as the exponential would magnify it.
inline Floats erfc(Floats x) {
  const Floats size = clamp(hn::Abs(x), 0, 10.5F);
  const Floats t = hn::Div(splat(2), hn::Add(size, splat(2)));
  const Floats high = hn::And(size, as_floats(splat_int(-0x1000)));  // Its square is exact.
  const Floats rest = hn::Mul(hn::Sub(high, size), hn::Add(high, size));
  const Floats tail =
      hn::Mul(hn::Mul(hn::Mul(t, horner(kErfc, t)), exp(rest)), exp(hn::Neg(hn::Mul(high, high))));
  return hn::IfThenElse(hn::Lt(x, splat(0)), hn::Sub(splat(2), tail), tail);
}

// Beyond 4 it is 1, and a further tail would be subnormal, which is slow.
inline Floats erf(Floats x) {
  const Floats size = clamp(hn::Abs(x), 0, 4);
  const Floats t = hn::Div(splat(2), hn::Add(size, splat(2)));
  const Floats square = hn::Mul(size, size);
  const Floats far = hn::NegMulAdd(hn::Mul(t, horner(kErfc, t)), exp(hn::Neg(square)), splat(1));
  return hn::CopySign(hn::IfThenElse(is_within(x, 1), hn::Mul(size, horner(kErf, square)), far), x);
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
