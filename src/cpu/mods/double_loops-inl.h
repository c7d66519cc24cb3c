// The vector loops of a mod that take or give float64.

#if defined(FLEXATTN_DOUBLE_LOOPS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_DOUBLE_LOOPS_INL_H
#undef FLEXATTN_DOUBLE_LOOPS_INL_H
#else
#define FLEXATTN_DOUBLE_LOOPS_INL_H
#endif

#include "cpu/engines/tiles.h"
#include "cpu/mods/loops.h"
#include "expr/operations.h"
#include "templates/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

inline constexpr hn::ScalableTag<double> kF64;
using Doubles = hn::Vec<hn::ScalableTag<double>>;
inline constexpr int kDoubleLanes = static_cast<int>(hn::MaxLanes(kF64));

HWY_INLINE Doubles splat_double(double value) { return hn::Set(kF64, value); }

// Values of 32 bits are widened as they are loaded and narrowed as they are stored, so a boolean
// is -1 or 0 in between.
template <class T>
HWY_INLINE Doubles load_doubles(const T* from, bool broadcast) {
  if (broadcast) {
    return splat_double(*from);
  }
  if constexpr (std::is_same_v<T, double>) {
    return hn::LoadU(kF64, from);
  } else {
    return hn::PromoteTo(kF64, hn::LoadU(hn::Rebind<T, hn::ScalableTag<double>>(), from));
  }
}

template <class T>
HWY_INLINE void store_doubles(Doubles values, T* to) {
  if constexpr (std::is_same_v<T, double>) {
    hn::StoreU(values, kF64, to);
  } else {
    const hn::Rebind<T, hn::ScalableTag<double>> half;
    hn::StoreU(hn::DemoteTo(half, values), half, to);
  }
}

// Applies the stateless `Function` to kInputs operands. All but the first are of type Rest.
template <class Out, class First, int kInputs, class Function, class Rest = double>
void double_elementwise(const LoopArgs& args) {
  const int lanes = (args.lanes + kLanes - 1) / kLanes * kLanes;
  const int rows = args.rows;
  const Strided out = args.out;
  const Strided in[] = {args.in[0], args.in[1], args.in[2]};
  for (int row = 0; row < rows; ++row) {
    for (int lane = 0; lane < lanes; lane += kDoubleLanes) {
      Doubles x[kInputs];
      unroll<kInputs>([&](auto i) FLEXATTN_INLINE {
        using In = std::conditional_t<decltype(i)::value == 0, First, Rest>;
        x[i] = load_doubles(&in[i].template at<In>(row, lane), in[i].lane_step == 0);
      });
      store_doubles(Function()(x), &out.at<Out>(row, 0) + lane);
    }
  }
}

template <class Mask>
HWY_INLINE Doubles truth(Mask mask) {
  return hn::IfThenElseZero(mask, splat_double(-1));
}

HWY_INLINE Doubles or_nan(Doubles result, Doubles a, Doubles b) {
  return hn::IfThenElse(hn::Or(hn::IsNaN(a), hn::IsNaN(b)), hn::Add(a, b), result);
}

HWY_INLINE Doubles within_float32(Doubles x) {
  const Doubles largest = splat_double(std::numeric_limits<float>::max());
  const Doubles size = hn::Abs(x);
  const auto beyond = hn::And(hn::Gt(size, largest), hn::Lt(size, splat_double(kInfinity)));
  return hn::IfThenElse(beyond, hn::CopySignToAbs(largest, x), x);
}

// `fast` where `ordinary`, and elsewhere the operation's own meaning.
template <class Mask>
HWY_INLINE Doubles patch_doubles(expr::Op op, Mask ordinary, Doubles fast, Doubles x, Doubles y) {
  if (HWY_LIKELY(hn::AllTrue(kF64, ordinary))) {
    return fast;
  }
  double xs[kDoubleLanes];
  double ys[kDoubleLanes];
  hn::StoreU(x, kF64, xs);
  hn::StoreU(y, kF64, ys);
  for (int lane = 0; lane < kDoubleLanes; ++lane) {
    xs[lane] = expr::operation(op).meaning.real(xs[lane], ys[lane]);
  }
  return hn::IfThenElse(ordinary, fast, hn::LoadU(kF64, xs));
}

// Whether hn::Log takes it, and whether hn::Exp does. Both are within 4 ulp there.
HWY_INLINE auto has_logarithm(Doubles x) {
  return hn::And(hn::Gt(x, splat_double(1e-300)), hn::Lt(x, splat_double(1e300)));
}
HWY_INLINE auto has_exponential(Doubles x) { return hn::Lt(hn::Abs(x), splat_double(700)); }

HWY_INLINE Doubles double_log(expr::Op op, Doubles x, double factor) {
  const Doubles log = hn::Log(kF64, hn::IfThenElse(has_logarithm(x), x, splat_double(1)));
  return patch_doubles(op, has_logarithm(x), hn::Mul(log, splat_double(factor)), x, x);
}

// `op` of x and y, which is e to the `power` where `known`. Within 2^-40.
template <class Mask>
HWY_INLINE Doubles as_exponential(expr::Op op, Mask known, Doubles power, Doubles x, Doubles y) {
  const auto ordinary = hn::And(known, has_exponential(power));
  return patch_doubles(op, ordinary, hn::Exp(kF64, hn::IfThenElseZero(ordinary, power)), x, y);
}

HWY_INLINE Doubles double_exp(expr::Op op, Doubles x, double factor) {
  return as_exponential(op, hn::Eq(x, x), hn::Mul(x, splat_double(factor)), x, x);
}

HWY_INLINE Doubles double_pow(Doubles x, Doubles y) {
  const Doubles log = hn::Log(kF64, hn::IfThenElse(has_logarithm(x), x, splat_double(1)));
  return as_exponential(expr::Op::pow, has_logarithm(x), hn::Mul(y, log), x, y);
}

// The quotient makes up for what 1 + x loses.
HWY_INLINE Doubles double_log1p(Doubles x) {
  const Doubles one = splat_double(1);
  const Doubles sum = hn::Add(x, one);
  const Doubles log = hn::Log(kF64, hn::IfThenElse(has_logarithm(sum), sum, one));
  const Doubles near =
      hn::IfThenElse(hn::Eq(sum, one), x, hn::Mul(log, hn::Div(x, hn::Sub(sum, one))));
  return patch_doubles(expr::Op::log1p, has_logarithm(sum), near, x, x);
}

// Exactly Python's. The floor of the rounded quotient is at most one too large, and a fused
// multiply-add rounds the true remainder.
template <expr::Op kOp>
HWY_INLINE Doubles double_division(Doubles x, Doubles y) {
  const Doubles zero = hn::Zero(kF64);
  const Doubles ratio = hn::Div(x, y);
  Doubles whole = hn::Floor(ratio);
  const Doubles rest = hn::Xor(hn::NegMulAdd(whole, y, x), hn::And(y, hn::SignBit(kF64)));
  whole = hn::IfThenElse(hn::Lt(rest, zero), hn::Sub(whole, splat_double(1)), whole);
  const auto ordinary = hn::And(hn::Lt(hn::Abs(ratio), splat_double(0x1p48)), hn::IsFinite(y));
  return patch_doubles(kOp, ordinary,
                       kOp == expr::Op::mod ? hn::CopySign(hn::NegMulAdd(whole, y, x), y) : whole,
                       x, y);
}

// For `//` or `%`.
template <class T>
Loop division_loop([[maybe_unused]] expr::Op op) {
#if HWY_NATIVE_FMA
  const auto quotient = [](const Doubles* x) FLEXATTN_INLINE {
    return double_division<expr::Op::floor_div>(x[0], x[1]);
  };
  const auto remainder = [](const Doubles* x)
                             FLEXATTN_INLINE { return double_division<expr::Op::mod>(x[0], x[1]); };
  return op == expr::Op::mod ? &double_elementwise<T, T, 2, decltype(remainder), T>
                             : &double_elementwise<T, T, 2, decltype(quotient), T>;
#else
  return nullptr;
#endif
}

HWY_INLINE Doubles double_sigmoid(Doubles x) {
  const Doubles one = splat_double(1);
  return hn::Div(one, hn::Add(one, double_exp(expr::Op::exp, hn::Neg(x), 1)));
}

HWY_INLINE Doubles double_tanh(Doubles x) {
  const auto ordinary = hn::Eq(x, x);
  return hn::IfThenElse(ordinary, hn::Tanh(kF64, hn::IfThenElseZero(ordinary, x)), x);
}

// With fused multiply-adds, whole turns come off exactly enough for a timestamp's difference.
template <expr::Op kOp>
HWY_INLINE Doubles double_wave(Doubles x) {
  constexpr double kTurn = 2 * std::numbers::pi;
  constexpr double kRestOfTurn = 2.4492935982947064e-16;
  const auto ordinary = hn::Lt(hn::Abs(x), splat_double(HWY_NATIVE_FMA != 0 ? 0x1p48 : 100));
  Doubles safe = hn::IfThenElseZero(ordinary, x);
  if constexpr (HWY_NATIVE_FMA != 0) {
    const Doubles turns = hn::Round(hn::Mul(safe, splat_double(1 / kTurn)));
    safe = hn::NegMulAdd(turns, splat_double(kRestOfTurn),
                         hn::NegMulAdd(turns, splat_double(kTurn), safe));
  }
  return patch_doubles(kOp, ordinary,
                       kOp == expr::Op::sin ? hn::Sin(kF64, safe) : hn::Cos(kF64, safe), x, x);
}

// Highway's `function`, which is within 4 ulp for magnitudes below `limit`.
template <class Function>
HWY_INLINE Doubles up_to(double limit, expr::Op op, Doubles x, const Function& function) {
  const auto ordinary = hn::Lt(hn::Abs(x), splat_double(limit));
  return patch_doubles(op, ordinary, function(hn::IfThenElseZero(ordinary, x)), x, x);
}
#define FLEXATTN_WITHIN(limit, op, Name) \
  up_to(limit, expr::Op::op, x[0],       \
        [](Doubles safe) FLEXATTN_INLINE { return hn::Name(kF64, safe); })

HWY_INLINE Doubles double_cosh(Doubles x) {
  const auto ordinary = has_exponential(x);
  const Doubles half = hn::Mul(hn::Exp(kF64, hn::IfThenElseZero(ordinary, x)), splat_double(0.5));
  return patch_doubles(expr::Op::cosh, ordinary, hn::Add(half, hn::Div(splat_double(0.25), half)),
                       x, x);
}

// Whether neither squares nor a quotient of such values leave float64's range.
HWY_INLINE auto are_modest(Doubles x, Doubles y) {
  const auto is_modest = [](Doubles size) FLEXATTN_INLINE {
    return hn::And(hn::Lt(size, splat_double(1e100)),
                   hn::Or(hn::Gt(size, splat_double(1e-100)), hn::Eq(size, hn::Zero(kF64))));
  };
  return hn::And(is_modest(hn::Abs(x)), is_modest(hn::Abs(y)));
}

HWY_INLINE Doubles double_hypot(Doubles x, Doubles y) {
  return patch_doubles(expr::Op::hypot, are_modest(x, y), hn::Sqrt(hn::MulAdd(x, x, hn::Mul(y, y))),
                       x, y);
}

HWY_INLINE Doubles double_atan2(Doubles y, Doubles x) {
  const hn::ScalableTag<std::int64_t> longs;
  const auto ordinary = are_modest(x, y);
  const Doubles ratio = hn::Div(hn::Abs(y), hn::Max(hn::Abs(x), splat_double(1e-200)));
  const Doubles angle = hn::Atan(kF64, hn::IfThenElseZero(ordinary, ratio));
  const auto behind = hn::RebindMask(kF64, hn::Lt(hn::BitCast(longs, x), hn::Zero(longs)));
  const Doubles turned =
      hn::IfThenElse(behind, hn::Sub(splat_double(std::numbers::pi), angle), angle);
  return patch_doubles(expr::Op::atan2, ordinary, hn::CopySign(turned, y), y, x);
}

// `near` is `op` of x and y within 2^-40. Where that could round to either of two float32 values,
// the operation's own meaning decides.
HWY_INLINE Doubles safe_to_round(expr::Op op, Doubles near, Doubles x, Doubles y) {
  const auto rounded = [&](double factor) FLEXATTN_INLINE {
    const hn::Rebind<float, hn::ScalableTag<double>> floats;
    return hn::PromoteTo(kF64, hn::DemoteTo(floats, hn::Mul(near, splat_double(factor))));
  };
  return patch_doubles(op, hn::Eq(rounded(1 - 0x1p-38), rounded(1 + 0x1p-38)), near, x, y);
}

HWY_INLINE Doubles safe_to_round(expr::Op op, Doubles near, Doubles x) {
  return safe_to_round(op, near, x, x);
}

// A loop whose result is `expression` of the vectors x[0], x[1], ...
#define FLEXATTN_LOOP(Out, First, inputs, expression)                                            \
  [] {                                                                                           \
    const auto function = [](const Doubles* x) FLEXATTN_INLINE { return expression; };           \
    return &double_elementwise<Out, First, inputs, decltype(function),                           \
                               std::conditional_t<std::is_same_v<First, float>, float, double>>; \
  }()

inline Loop double_loop(expr::Op op) {
  using enum expr::Op;
  using Int = std::int32_t;
  switch (op) {
      // clang-format off
    case neg: return FLEXATTN_LOOP(double, double, 1, hn::Neg(x[0]));
    case abs: return FLEXATTN_LOOP(double, double, 1, hn::Abs(x[0]));
    case add: return FLEXATTN_LOOP(double, double, 2, hn::Add(x[0], x[1]));
    case sub: return FLEXATTN_LOOP(double, double, 2, hn::Sub(x[0], x[1]));
    case mul: return FLEXATTN_LOOP(double, double, 2, hn::Mul(x[0], x[1]));
    case div: return FLEXATTN_LOOP(double, double, 2, hn::Div(x[0], x[1]));
    case min: return FLEXATTN_LOOP(double, double, 2, or_nan(hn::Min(x[0], x[1]), x[0], x[1]));
    case max: return FLEXATTN_LOOP(double, double, 2, or_nan(hn::Max(x[0], x[1]), x[0], x[1]));
    case pow: return FLEXATTN_LOOP(double, double, 2, double_pow(x[0], x[1]));
    case less: return FLEXATTN_LOOP(Int, double, 2, truth(hn::Lt(x[0], x[1])));
    case less_equal: return FLEXATTN_LOOP(Int, double, 2, truth(hn::Le(x[0], x[1])));
    case equal: return FLEXATTN_LOOP(Int, double, 2, truth(hn::Eq(x[0], x[1])));
    case not_equal: return FLEXATTN_LOOP(Int, double, 2, truth(hn::Not(hn::Eq(x[0], x[1]))));
    case where: return FLEXATTN_LOOP(double, Int, 3, hn::IfThenElse(hn::Lt(x[0], hn::Zero(kF64)), x[1], x[2]));
    case floor_div: case mod: return division_loop<double>(op);
    case floor: return FLEXATTN_LOOP(double, double, 1, hn::Floor(x[0]));
    case exp: return FLEXATTN_LOOP(double, double, 1, double_exp(expr::Op::exp, x[0], 1));
    case exp2: return FLEXATTN_LOOP(double, double, 1, double_exp(expr::Op::exp2, x[0], std::numbers::ln2));
    case log: return FLEXATTN_LOOP(double, double, 1, double_log(expr::Op::log, x[0], 1));
    case log2: return FLEXATTN_LOOP(double, double, 1, double_log(expr::Op::log2, x[0], std::numbers::log2e));
    case log1p: return FLEXATTN_LOOP(double, double, 1, double_log1p(x[0]));
    case sqrt: return FLEXATTN_LOOP(double, double, 1, hn::Sqrt(x[0]));
    case tanh: return FLEXATTN_LOOP(double, double, 1, double_tanh(x[0]));
    case sigmoid: return FLEXATTN_LOOP(double, double, 1, double_sigmoid(x[0]));
    case sin: return FLEXATTN_LOOP(double, double, 1, double_wave<expr::Op::sin>(x[0]));
    case cos: return FLEXATTN_LOOP(double, double, 1, double_wave<expr::Op::cos>(x[0]));
    case asin: return FLEXATTN_LOOP(double, double, 1, FLEXATTN_WITHIN(1, asin, Asin));
    case atan: return FLEXATTN_LOOP(double, double, 1, FLEXATTN_WITHIN(1e300, atan, Atan));
    case sinh: return FLEXATTN_LOOP(double, double, 1, FLEXATTN_WITHIN(700, sinh, Sinh));
    case cosh: return FLEXATTN_LOOP(double, double, 1, double_cosh(x[0]));
    case asinh: return FLEXATTN_LOOP(double, double, 1, FLEXATTN_WITHIN(1e100, asinh, Asinh));
    case expm1: return FLEXATTN_LOOP(double, double, 1, FLEXATTN_WITHIN(700, expm1, Expm1));
    case atan2: return FLEXATTN_LOOP(double, double, 2, double_atan2(x[0], x[1]));
    case hypot: return FLEXATTN_LOOP(double, double, 2, double_hypot(x[0], x[1]));
    case stop_gradient: return FLEXATTN_LOOP(double, double, 1, x[0]);
    default: return nullptr;
      // clang-format on
  }
}

inline Loop exact_loop([[maybe_unused]] expr::Op op) {
#if HWY_TARGET != HWY_EMU128
  using expr::Op;
  switch (op) {
      // clang-format off
    case Op::exp: return FLEXATTN_LOOP(float, float, 1, safe_to_round(Op::exp, double_exp(Op::exp, x[0], 1), x[0]));
    case Op::exp2: return FLEXATTN_LOOP(float, float, 1, safe_to_round(Op::exp2, double_exp(Op::exp2, x[0], std::numbers::ln2), x[0]));
    case Op::log: return FLEXATTN_LOOP(float, float, 1, safe_to_round(Op::log, double_log(Op::log, x[0], 1), x[0]));
    case Op::log2: return FLEXATTN_LOOP(float, float, 1, safe_to_round(Op::log2, double_log(Op::log2, x[0], std::numbers::log2e), x[0]));
    case Op::sigmoid: return FLEXATTN_LOOP(float, float, 1, safe_to_round(Op::sigmoid, double_sigmoid(x[0]), x[0]));
    case Op::log1p: return FLEXATTN_LOOP(float, float, 1, safe_to_round(Op::log1p, double_log1p(x[0]), x[0]));
    case Op::tanh: return FLEXATTN_LOOP(float, float, 1, safe_to_round(Op::tanh, double_tanh(x[0]), x[0]));
    case Op::atan2: return FLEXATTN_LOOP(float, float, 2, safe_to_round(Op::atan2, double_atan2(x[0], x[1]), x[0], x[1]));
    case Op::hypot: return FLEXATTN_LOOP(float, float, 2, safe_to_round(Op::hypot, double_hypot(x[0], x[1]), x[0], x[1]));
    default: break;
      // clang-format on
  }
#endif
  return nullptr;
}

inline Loop double_cast_loop(expr::Type from, expr::Type to) {
  using Int = std::int32_t;
  if (to == expr::Type::float32) {
    return FLEXATTN_LOOP(float, double, 1, x[0]);
  }
  if (to == expr::Type::int64) {
    return FLEXATTN_LOOP(Int, double, 1, hn::IfThenZeroElse(hn::IsNaN(x[0]), x[0]));
  }
  if (from == expr::Type::float32) {
    return FLEXATTN_LOOP(double, float, 1, x[0]);
  }
  return from == expr::Type::boolean ? FLEXATTN_LOOP(double, Int, 1, hn::Abs(x[0]))
                                     : FLEXATTN_LOOP(double, Int, 1, x[0]);
}

inline Loop narrowing_loop() { return FLEXATTN_LOOP(float, double, 1, within_float32(x[0])); }

#undef FLEXATTN_LOOP
#undef FLEXATTN_WITHIN

template <class T>
void settle_lanes(expr::Op op, const Leeway& leeway, const LoopArgs& args) {
  const hn::ScalableTag<T> tag;
  constexpr int kCount = hn::MaxLanes(tag);
  const auto all = [&](double value)
                       FLEXATTN_INLINE { return hn::Set(tag, static_cast<T>(value)); };
  const auto factor = all(leeway.factor);
  const auto offset = all(leeway.offset);
  const auto relative = all(leeway.relative);
  const auto absolute = all(leeway.absolute);
  const Strided x = args.in[0];
  const Strided y = args.in[expr::operation(op).form.arity - 1];
  for (int row = 0; row < args.rows; ++row) {
    T* const out = &args.out.at<T>(row, 0);
    for (int first = 0; first < args.lanes; first += kCount) {
      const auto near = hn::LoadU(tag, out + first);
      const auto used = hn::MulAdd(near, factor, offset);
      const auto distance = hn::Abs(leeway.only_sign ? used : hn::Sub(used, hn::Round(used)));
      const auto doubtful =
          hn::Not(hn::Gt(distance, hn::MulAdd(hn::Abs(near), relative, absolute)));
      std::uint8_t bytes[8] = {};
      hn::StoreMaskBits(tag, doubtful, bytes);
      for (auto left = load_as<std::uint32_t>(bytes, 0); left != 0; left &= left - 1) {
        if (const int lane = first + std::countr_zero(left); lane < args.lanes) {
          out[lane] = static_cast<T>(
              expr::operation(op).meaning.real(x.at<T>(row, lane), y.at<T>(row, lane)));
        }
      }
    }
  }
}

inline void settle(expr::Op op, expr::Type type, const Leeway& leeway, const LoopArgs& args) {
  (type == expr::Type::float64 ? settle_lanes<double> : settle_lanes<float>)(op, leeway, args);
}

inline void to_longs(expr::Type from, const LoopArgs& args) {
  const hn::ScalableTag<std::int64_t> longs;
  const Strided in = args.in[0];
  for (int row = 0; row < args.rows; ++row) {
    for (int lane = 0; lane < args.lanes; lane += kDoubleLanes) {
      const Doubles x = from == expr::Type::float64
                            ? load_doubles(&in.at<double>(row, lane), in.lane_step == 0)
                            : load_doubles(&in.at<float>(row, lane), in.lane_step == 0);
      const auto within = hn::Lt(hn::Abs(x), splat_double(0x1p63));
      const auto limit = hn::Xor(hn::BroadcastSignBit(hn::BitCast(longs, x)),
                                 hn::Set(longs, std::numeric_limits<std::int64_t>::max()));
      hn::StoreU(hn::IfThenElse(hn::RebindMask(longs, hn::Or(within, hn::IsNaN(x))),
                                hn::ConvertTo(longs, hn::IfThenElseZero(within, x)), limit),
                 longs, &args.out.at<std::int64_t>(row, 0) + lane);
    }
  }
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
