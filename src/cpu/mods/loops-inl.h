// One vector loop for each operation of a mod.

#if defined(FLEXATTN_MOD_LOOPS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_MOD_LOOPS_INL_H
#undef FLEXATTN_MOD_LOOPS_INL_H
#else
#define FLEXATTN_MOD_LOOPS_INL_H
#endif

#include "cpu/engines/tiles.h"
#include "cpu/mods/double_loops-inl.h"
#include "cpu/mods/loops.h"
#include "templates/simd/special-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {

// A Strided as the inner loop sees it.
struct Stream {
  float* data;
  std::ptrdiff_t step;
  bool broadcast;

  template <int kCount>
  HWY_INLINE void next(Floats (&values)[kCount]) {
    if (broadcast) {
      unroll<kCount>([&](auto i) FLEXATTN_INLINE { values[i] = splat(data[i * step]); });
    } else {
      unroll<kCount>([&](auto i) FLEXATTN_INLINE { values[i] = load(data + i * step); });
    }
    data += kCount * step;
  }
};

// Calls body(out, in, count) for each line of vectors. Lines run along the longer side.
template <int kInputs, class Body>
HWY_INLINE void for_each_line(const LoopArgs& args, const Body& body) {
  const int vectors = (args.lanes + kLanes - 1) / kLanes;
  const bool down = args.rows >= vectors;
  for (int line = 0; line < (down ? vectors : args.rows); ++line) {
    const auto stream = [&](const Strided& values) FLEXATTN_INLINE {
      return Stream{&values.at<float>(down ? 0 : line, down ? line * kLanes : 0),
                    down ? values.row_step : values.lane_step * kLanes, values.lane_step == 0};
    };
    Stream in[kInputs];
    unroll<kInputs>([&](auto i) FLEXATTN_INLINE { in[i] = stream(args.in[i]); });
    body(stream(args.out), in, down ? args.rows : vectors);
  }
}

HWY_INLINE void reinterpret(Floats bits, Floats& as) { as = bits; }
HWY_INLINE void reinterpret(Floats bits, Ints& as) { as = as_ints(bits); }

// Applies the stateless `Function` to kInputs vectors of type V.
template <class V, int kInputs, class Function, bool kUnrolled = true>
void elementwise(const LoopArgs& args) {
  for_each_line<kInputs>(args, [](Stream out, Stream(&in)[kInputs], int count) FLEXATTN_INLINE {
    const auto take = [&](auto together) FLEXATTN_INLINE {
      for (; count >= together; count -= together, out.data += together * out.step) {
        Floats bits[kInputs][together];
        unroll<kInputs>([&](auto i) FLEXATTN_INLINE { in[i].next(bits[i]); });
        unroll<together>([&](auto j) FLEXATTN_INLINE {
          V x[kInputs];
          unroll<kInputs>([&](auto i) FLEXATTN_INLINE { reinterpret(bits[i][j], x[i]); });
          store(as_floats(Function()(x)), out.data + j * out.step);
        });
      }
    };
    if constexpr (kUnrolled && !kEmulated) {
      take(std::integral_constant<int, 4>());
    }
    take(std::integral_constant<int, 1>());
  });
}

template <class Mask>
HWY_INLINE Ints as_boolean(Mask mask) {
  return hn::VecFromMask(kI32, hn::RebindMask(kI32, mask));
}

// A float64 quotient of 32-bit integers is never rounded across a whole number.
template <bool kRemainder>
HWY_INLINE Ints floor_divide(Ints a, Ints b) {
  const hn::ScalableTag<double> doubles;
  const hn::Half<hn::ScalableTag<std::int32_t>> half;
  const auto zero = hn::Eq(b, hn::Zero(kI32));
  b = hn::IfThenElse(zero, splat_int(1), b);
  const auto divide = [&](auto x, auto y) FLEXATTN_INLINE {
    const auto dividend = hn::PromoteTo(doubles, x);
    const auto divisor = hn::PromoteTo(doubles, y);
    const auto quotient = hn::Floor(hn::Div(dividend, divisor));
    return hn::DemoteTo(half, kRemainder ? hn::NegMulAdd(quotient, divisor, dividend) : quotient);
  };
  return hn::IfThenZeroElse(
      zero, hn::Combine(kI32, divide(hn::UpperHalf(half, a), hn::UpperHalf(half, b)),
                        divide(hn::LowerHalf(half, a), hn::LowerHalf(half, b))));
}

HWY_INLINE Floats keep_nan(Floats result, Floats a, Floats b) {
  return hn::IfThenElse(hn::Or(hn::IsNaN(a), hn::IsNaN(b)), splat(kNan), result);
}

// Unsigned, so that junk in padded lanes wraps on the portable target too.
HWY_INLINE auto wrapping(Ints x) { return hn::BitCast(kU32, x); }
HWY_INLINE auto is_shift_count(Ints x) { return hn::Lt(wrapping(x), hn::Set(kU32, 32)); }

// A loop whose result is `expression` of the vectors x[0], x[1], ...
#define FLEXATTN_LOOP(V, inputs, expression)                                     \
  [] {                                                                           \
    const auto function = [](const V* x) FLEXATTN_INLINE { return expression; }; \
    return &elementwise<V, inputs, decltype(function)>;                          \
  }()

// The same for a long function, whose loop gains nothing from unrolling.
#define FLEXATTN_CALL(inputs, expression)                                             \
  [] {                                                                                \
    const auto function = [](const Floats* x) FLEXATTN_INLINE { return expression; }; \
    return &elementwise<Floats, inputs, decltype(function), false>;                   \
  }()

inline Loop float_loop(expr::Op op) {
  using enum expr::Op;
  namespace math = HWY_NAMESPACE;
  switch (op) {
      // clang-format off
    case neg: return FLEXATTN_LOOP(Floats, 1, hn::Neg(x[0]));
    case abs: return FLEXATTN_LOOP(Floats, 1, hn::Abs(x[0]));
    case add: return FLEXATTN_LOOP(Floats, 2, hn::Add(x[0], x[1]));
    case sub: return FLEXATTN_LOOP(Floats, 2, hn::Sub(x[0], x[1]));
    case mul: return FLEXATTN_LOOP(Floats, 2, hn::Mul(x[0], x[1]));
    case div: return FLEXATTN_LOOP(Floats, 2, hn::Div(x[0], x[1]));
    case min: return FLEXATTN_LOOP(Floats, 2, keep_nan(hn::Min(x[0], x[1]), x[0], x[1]));
    case max: return FLEXATTN_LOOP(Floats, 2, keep_nan(hn::Max(x[0], x[1]), x[0], x[1]));
    case pow: return FLEXATTN_CALL(2, math::pow(x[0], x[1]));
    case less: return FLEXATTN_LOOP(Floats, 2, as_boolean(hn::Lt(x[0], x[1])));
    case less_equal: return FLEXATTN_LOOP(Floats, 2, as_boolean(hn::Le(x[0], x[1])));
    case equal: return FLEXATTN_LOOP(Floats, 2, as_boolean(hn::Eq(x[0], x[1])));
    case not_equal: return FLEXATTN_LOOP(Floats, 2, as_boolean(hn::Not(hn::Eq(x[0], x[1]))));
    case floor_div: case mod: return division_loop<float>(op);
    case floor: return FLEXATTN_LOOP(Floats, 1, hn::Floor(x[0]));
    case exp: return FLEXATTN_LOOP(Floats, 1, math::exp(x[0]));
    case exp2: return FLEXATTN_LOOP(Floats, 1, math::exp2(x[0]));
    case log: return FLEXATTN_LOOP(Floats, 1, math::log(x[0]));
    case log2: return FLEXATTN_LOOP(Floats, 1, hn::Mul(math::log(x[0]), splat(kLog2E)));
    case sqrt: return FLEXATTN_LOOP(Floats, 1, hn::Sqrt(x[0]));
    case tanh: return FLEXATTN_LOOP(Floats, 1, math::tanh(x[0]));
    case sigmoid: return FLEXATTN_LOOP(Floats, 1, math::sigmoid(x[0]));
    case sin: return FLEXATTN_LOOP(Floats, 1, sine_or_cosine<true>(x[0]));
    case cos: return FLEXATTN_LOOP(Floats, 1, sine_or_cosine<false>(x[0]));
    case tan: return FLEXATTN_CALL(1, math::tan(x[0]));
    case asin: return FLEXATTN_CALL(1, math::asin(x[0]));
    case acos: return FLEXATTN_CALL(1, math::acos(x[0]));
    case atan: return FLEXATTN_CALL(1, math::atan(x[0]));
    case sinh: return FLEXATTN_CALL(1, math::sinh(x[0]));
    case cosh: return FLEXATTN_CALL(1, math::cosh(x[0]));
    case asinh: return FLEXATTN_CALL(1, math::asinh(x[0]));
    case acosh: return FLEXATTN_CALL(1, math::acosh(x[0]));
    case atanh: return FLEXATTN_CALL(1, math::atanh(x[0]));
    case erf: return FLEXATTN_CALL(1, math::erf(x[0]));
    case erfc: return FLEXATTN_CALL(1, math::erfc(x[0]));
    case log1p: return FLEXATTN_CALL(1, math::log1p(x[0]));
    case expm1: return FLEXATTN_CALL(1, math::expm1(x[0]));
    case atan2: return FLEXATTN_CALL(2, math::atan2(x[0], x[1]));
    case hypot: return FLEXATTN_CALL(2, math::hypot(x[0], x[1]));
    case stop_gradient: return FLEXATTN_LOOP(Floats, 1, x[0]);
    case cast: return FLEXATTN_LOOP(Floats, 1, hn::ConvertTo(kI32, hn::IfThenZeroElse(hn::IsNaN(x[0]), x[0])));
    default: return nullptr;
      // clang-format on
  }
}

// Also for booleans, on which the bitwise operations are the logical ones.
inline Loop integer_loop(expr::Op op) {
  using enum expr::Op;
  switch (op) {
      // clang-format off
    case neg: return FLEXATTN_LOOP(Ints, 1, hn::Sub(hn::Zero(kU32), wrapping(x[0])));
    case abs: return FLEXATTN_LOOP(Ints, 1, hn::Abs(x[0]));
    case add: return FLEXATTN_LOOP(Ints, 2, hn::Add(wrapping(x[0]), wrapping(x[1])));
    case sub: return FLEXATTN_LOOP(Ints, 2, hn::Sub(wrapping(x[0]), wrapping(x[1])));
    case mul: return FLEXATTN_LOOP(Ints, 2, hn::Mul(wrapping(x[0]), wrapping(x[1])));
    case floor_div: return FLEXATTN_LOOP(Ints, 2, floor_divide<false>(x[0], x[1]));
    case mod: return FLEXATTN_LOOP(Ints, 2, floor_divide<true>(x[0], x[1]));
    case min: return FLEXATTN_LOOP(Ints, 2, hn::Min(x[0], x[1]));
    case max: return FLEXATTN_LOOP(Ints, 2, hn::Max(x[0], x[1]));
    case bit_not: return FLEXATTN_LOOP(Ints, 1, hn::Not(x[0]));
    case bit_and: return FLEXATTN_LOOP(Ints, 2, hn::And(x[0], x[1]));
    case bit_or: return FLEXATTN_LOOP(Ints, 2, hn::Or(x[0], x[1]));
    case bit_xor: return FLEXATTN_LOOP(Ints, 2, hn::Xor(x[0], x[1]));
    case shift_left: return FLEXATTN_LOOP(Ints, 2, hn::IfThenElseZero(is_shift_count(x[1]), hn::Shl(wrapping(x[0]), hn::And(wrapping(x[1]), hn::Set(kU32, 31)))));
    case shift_right: return FLEXATTN_LOOP(Ints, 2, hn::Shr(x[0], as_ints(hn::Min(wrapping(x[1]), hn::Set(kU32, 31)))));
    case less: return FLEXATTN_LOOP(Ints, 2, as_boolean(hn::Lt(x[0], x[1])));
    case less_equal: return FLEXATTN_LOOP(Ints, 2, hn::Not(as_boolean(hn::Lt(x[1], x[0]))));
    case equal: return FLEXATTN_LOOP(Ints, 2, as_boolean(hn::Eq(x[0], x[1])));
    case not_equal: return FLEXATTN_LOOP(Ints, 2, hn::Not(as_boolean(hn::Eq(x[0], x[1]))));
    case where: return FLEXATTN_LOOP(Ints, 3, hn::IfVecThenElse(x[0], x[1], x[2]));
    case cast: return FLEXATTN_LOOP(Ints, 1, hn::ConvertTo(kF32, x[0]));
    default: return nullptr;
      // clang-format on
  }
}

inline Loop find_loop(expr::Op op, expr::Type from, expr::Type to) {
  if (from == expr::Type::float64 || to == expr::Type::float64) {
    return op == expr::Op::cast ? double_cast_loop(from, to) : double_loop(op);
  }
  if (op == expr::Op::cast && from == expr::Type::boolean) {
    return to == expr::Type::float32 ? FLEXATTN_LOOP(Floats, 1, hn::And(x[0], splat(1)))
                                     : FLEXATTN_LOOP(Ints, 1, hn::And(x[0], splat_int(1)));
  }
  return from == expr::Type::float32 ? float_loop(op) : integer_loop(op);
}

inline Loop fused_loop(Fused kind) {
  switch (kind) {
    case Fused::mul_add:
      return FLEXATTN_LOOP(Floats, 3, hn::MulAdd(x[0], x[1], x[2]));
    case Fused::mul_sub:
      return FLEXATTN_LOOP(Floats, 3, hn::MulSub(x[0], x[1], x[2]));
    case Fused::sub_mul:
      return FLEXATTN_LOOP(Floats, 3, hn::NegMulAdd(x[0], x[1], x[2]));
    case Fused::narrow:
      return narrowing_loop();
    default:
      return FLEXATTN_LOOP(Floats, 1, x[0]);
  }
}

#undef FLEXATTN_CALL
#undef FLEXATTN_LOOP

// A word for each row, from the masks that test(vectors) gives for kInputs operands.
template <int kInputs, class Test>
HWY_INLINE void collect_bits(const Strided* inputs, int rows, int lanes, std::uint64_t* bits,
                             const Test& test) {
  for (int lane = 0; lane < std::min(lanes, kMostPanelRows); lane += kLanes) {
    Stream in[kInputs];
    unroll<kInputs>([&](auto i) FLEXATTN_INLINE {
      in[i] = {&inputs[i].template at<float>(0, lane), inputs[i].row_step,
               inputs[i].lane_step == 0};
    });
    int row = 0;
    const auto take = [&](auto together) FLEXATTN_INLINE {
      for (; row + together <= rows; row += together) {
        Floats x[kInputs][together];
        unroll<kInputs>([&](auto i) FLEXATTN_INLINE { in[i].next(x[i]); });
        unroll<together>([&](auto j) FLEXATTN_INLINE {
          std::uint8_t bytes[8] = {};
          hn::StoreMaskBits(kI32, test(as_ints(x[0][j]), as_ints(x[kInputs - 1][j])), bytes);
          auto* to = reinterpret_cast<std::uint8_t*>(bits + row + j) + lane / 8;
          if constexpr (kLanes >= 8) {
            std::memcpy(to, bytes, kLanes / 8);
          } else {
            *to = lane % 8 == 0 ? bytes[0] : *to | bytes[0] << kLanes;
          }
        });
      }
    };
    take(std::integral_constant<int, kEmulated ? 1 : 4>());
    take(std::integral_constant<int, 1>());
  }
}

inline void to_bits(const Strided& values, int rows, int lanes, std::uint64_t* bits) {
  collect_bits<1>(&values, rows, lanes, bits,
                  [](Ints x, Ints /*same*/) FLEXATTN_INLINE { return hn::MaskFromVec(x); });
}

inline void compare_to_bits(expr::Op op, const LoopArgs& args) {
  const auto collect = [&](const auto& test) FLEXATTN_INLINE {
    collect_bits<2>(args.in.data(), args.rows, args.lanes,
                    static_cast<std::uint64_t*>(args.out.data), test);
  };
  if (op == expr::Op::less) {
    collect([](Ints a, Ints b) FLEXATTN_INLINE { return hn::Lt(a, b); });
  } else if (op == expr::Op::less_equal) {
    collect([](Ints a, Ints b) FLEXATTN_INLINE { return hn::Not(hn::Lt(b, a)); });
  } else if (op == expr::Op::equal) {
    collect([](Ints a, Ints b) FLEXATTN_INLINE { return hn::Eq(a, b); });
  } else {
    collect([](Ints a, Ints b) FLEXATTN_INLINE { return hn::Not(hn::Eq(a, b)); });
  }
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
