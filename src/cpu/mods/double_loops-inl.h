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

// Applies the stateless `Function` to kInputs operands. All but the first are float64.
template <class Out, class First, int kInputs, class Function>
void double_elementwise(const LoopArgs& args) {
  const int lanes = (args.lanes + kLanes - 1) / kLanes * kLanes;
  const int rows = args.rows;
  const Strided out = args.out;
  const Strided in[] = {args.in[0], args.in[1], args.in[2]};
  for (int row = 0; row < rows; ++row) {
    for (int lane = 0; lane < lanes; lane += kDoubleLanes) {
      Doubles x[kInputs];
      unroll<kInputs>([&](auto i) FLEXATTN_INLINE {
        using In = std::conditional_t<decltype(i)::value == 0, First, double>;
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

HWY_INLINE Doubles double_sigmoid(Doubles x) {
  const Doubles one = splat_double(1);
  return hn::Div(one, hn::Add(one, double_exp(expr::Op::exp, hn::Neg(x), 1)));
}

HWY_INLINE Doubles double_tanh(Doubles x) {
  const auto ordinary = hn::Eq(x, x);
  return hn::IfThenElse(ordinary, hn::Tanh(kF64, hn::IfThenElseZero(ordinary, x)), x);
}

// The same ranges as for float32.
template <expr::Op kOp>
HWY_INLINE Doubles double_wave(Doubles x) {
  const auto ordinary = hn::Lt(hn::Abs(x), splat_double(HWY_NATIVE_FMA != 0 ? 39000 : 100));
  const Doubles safe = hn::IfThenElseZero(ordinary, x);
  return patch_doubles(kOp, ordinary,
                       kOp == expr::Op::sin ? hn::Sin(kF64, safe) : hn::Cos(kF64, safe), x, x);
}

// `near` is `op` of x within 2^-40. Where that could round to either of two float32 values, the
// operation's own meaning decides.
HWY_INLINE Doubles safe_to_round(expr::Op op, Doubles near, Doubles x) {
  const auto rounded = [&](double factor) FLEXATTN_INLINE {
    const hn::Rebind<float, hn::ScalableTag<double>> floats;
    return hn::PromoteTo(kF64, hn::DemoteTo(floats, hn::Mul(near, splat_double(factor))));
  };
  return patch_doubles(op, hn::Eq(rounded(1 - 0x1p-38), rounded(1 + 0x1p-38)), near, x, x);
}

// A loop whose result is `expression` of the vectors x[0], x[1], ...
#define FLEXATTN_LOOP(Out, First, inputs, expression)                                  \
  [] {                                                                                 \
    const auto function = [](const Doubles* x) FLEXATTN_INLINE { return expression; }; \
    return &double_elementwise<Out, First, inputs, decltype(function)>;                \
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
    case floor: return FLEXATTN_LOOP(double, double, 1, hn::Floor(x[0]));
    case exp: return FLEXATTN_LOOP(double, double, 1, double_exp(expr::Op::exp, x[0], 1));
    case exp2: return FLEXATTN_LOOP(double, double, 1, double_exp(expr::Op::exp2, x[0], std::numbers::ln2));
    case log: return FLEXATTN_LOOP(double, double, 1, double_log(expr::Op::log, x[0], 1));
    case log2: return FLEXATTN_LOOP(double, double, 1, double_log(expr::Op::log2, x[0], std::numbers::log2e));
    case sqrt: return FLEXATTN_LOOP(double, double, 1, hn::Sqrt(x[0]));
    case tanh: return FLEXATTN_LOOP(double, double, 1, double_tanh(x[0]));
    case sigmoid: return FLEXATTN_LOOP(double, double, 1, double_sigmoid(x[0]));
    case sin: return FLEXATTN_LOOP(double, double, 1, double_wave<expr::Op::sin>(x[0]));
    case cos: return FLEXATTN_LOOP(double, double, 1, double_wave<expr::Op::cos>(x[0]));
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

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
