// The loops of a mod whose integers need 64 bits. Operands are laid out flat, a few rows at a time,
// so that each operation is a plain loop, which the compiler makes of the target's vectors.

#if defined(FLEXATTN_LONG_LOOPS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FLEXATTN_LONG_LOOPS_INL_H
#undef FLEXATTN_LONG_LOOPS_INL_H
#else
#define FLEXATTN_LONG_LOOPS_INL_H
#endif

#include "core/memory.h"
#include "cpu/engines/tiles.h"
#include "cpu/mods/loops.h"
#include "expr/scalar_ops.h"
#include "templates/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flexattn::cpu::HWY_NAMESPACE {
namespace longs {

using Long = std::int64_t;
using Bits = std::uint64_t;  // Wraps.

inline constexpr int kPiece = 256;
static_assert(kPiece >= kTileKeys + kMostPanelRows + kMostLanes);

struct Piece {
  Long* out;
  const Long* in[3];
  int count;

  template <class Function>
  HWY_INLINE void each(const Function& function) const {
    Long* __restrict to = out;
    const Long* x = in[0];
    const Long* y = in[1];
    const Long* z = in[2];
    for (int i = 0, end = count; i < end; ++i) {
      to[i] = static_cast<Long>(function(x[i], y[i], z[i]));
    }
  }
};

// Below this, a float64 holds any remainder exactly.
inline constexpr Long kLargestDivisor = Long{1} << 52;

// Two float64 estimates leave the quotient off by at most one.
template <bool kRemainder>
HWY_INLINE void divide(const Piece& piece, Long divisor) {
  if (std::has_single_bit(expr::bits(divisor))) {
    const int shift = std::countr_zero(expr::bits(divisor));
    piece.each([=](Long x, Long, Long)
                   FLEXATTN_INLINE { return kRemainder ? x & (divisor - 1) : x >> shift; });
    return;
  }
  const double inverse = 1 / static_cast<double>(divisor);
  piece.each([=](Long x, Long, Long) FLEXATTN_INLINE {
    const auto coarse = static_cast<Long>(static_cast<double>(x) * inverse);
    const Long left = expr::wrap(expr::bits(x) - expr::bits(coarse) * expr::bits(divisor));
    const auto fine = static_cast<Long>(static_cast<double>(left) * inverse);
    const Long rest = left - fine * divisor;
    const Long off = rest < 0 ? -1 : rest >= divisor ? 1 : 0;
    return kRemainder ? rest - off * divisor : coarse + fine + off;
  });
}

#define FLEXATTN_EACH(T, expression)                             \
  piece.each([](T x, [[maybe_unused]] T y, [[maybe_unused]] T z) \
                 FLEXATTN_INLINE { return expression; })

// A boolean is -1 or 0.
HWY_NOINLINE inline void compute(expr::Op op, const Piece& piece) {
  using enum expr::Op;
  switch (op) {
      // clang-format off
    case neg: return FLEXATTN_EACH(Bits, 0 - x);
    case abs: return FLEXATTN_EACH(Long, x < 0 ? 0 - expr::bits(x) : expr::bits(x));
    case add: return FLEXATTN_EACH(Bits, x + y);
    case sub: return FLEXATTN_EACH(Bits, x - y);
    case mul: return FLEXATTN_EACH(Bits, x * y);
    case floor_div: return divide<false>(piece, *piece.in[1]);
    case mod: return divide<true>(piece, *piece.in[1]);
    case min: return FLEXATTN_EACH(Long, x < y ? x : y);
    case max: return FLEXATTN_EACH(Long, x < y ? y : x);
    case bit_not: return FLEXATTN_EACH(Bits, ~x);
    case bit_and: return FLEXATTN_EACH(Bits, x & y);
    case bit_or: return FLEXATTN_EACH(Bits, x | y);
    case bit_xor: return FLEXATTN_EACH(Bits, x ^ y);
    case shift_left: return FLEXATTN_EACH(Bits, (x << (y & 63)) & (y < 64 ? ~Bits{0} : 0));
    case shift_right: return FLEXATTN_EACH(Long, x >> (expr::bits(y) < 63 ? y : 63));
    case less: return FLEXATTN_EACH(Long, x < y ? Long{-1} : 0);
    case less_equal: return FLEXATTN_EACH(Long, x <= y ? Long{-1} : 0);
    case equal: return FLEXATTN_EACH(Long, x == y ? Long{-1} : 0);
    case not_equal: return FLEXATTN_EACH(Long, x != y ? Long{-1} : 0);
    default: return FLEXATTN_EACH(Long, (x & y) | (~x & z));
      // clang-format on
  }
}

#undef FLEXATTN_EACH

template <class T>
HWY_NOINLINE void lay_flat(Strided from, Span rows, int width, Long* __restrict to) {
  for (auto row = static_cast<int>(rows.begin); row < rows.end; ++row, to += width) {
    const T* values = &from.at<T>(row, 0);
    for (int lane = 0; lane < width; lane += kLanes) {
      if (from.lane_step == 0) {
        std::fill_n(to + lane, kLanes, Long{*values});
      } else {
        std::copy_n(values + lane, kLanes, to + lane);
      }
    }
  }
}

// A float32 is rounded from the float64, as expr::apply's is.
template <class T>
HWY_NOINLINE void put_rows(const Long* __restrict from, Span rows, int width, Strided to) {
  using Via = std::conditional_t<std::is_floating_point_v<T>, double, Long>;
  const bool flat = to.row_step == width;
  const std::int64_t count = flat ? rows.size() * width : width;
  for (auto row = static_cast<int>(rows.begin); row < (flat ? rows.begin + 1 : rows.end); ++row) {
    T* values = &to.at<T>(row, 0);
    for (std::int64_t i = 0; i < count; ++i) {
      values[i] = static_cast<T>(static_cast<Via>(from[i]));
    }
    from += count;
  }
}

inline bool has_loop(const LongStep& step, const LoopArgs& args) {
  if (step.op != expr::Op::floor_div && step.op != expr::Op::mod) {
    return step.op != expr::Op::pow;
  }
  const Strided& by = args.in[1];
  const Long divisor = step.wide[1] ? by.at<Long>(0, 0) : by.at<std::int32_t>(0, 0);
  return by.lane_step == 0 && by.row_step == 0 && divisor > 0 && divisor < kLargestDivisor;
}

}  // namespace longs

inline bool run_on_longs(const LongStep& step, const LoopArgs& args) {
  using namespace longs;
  if (!has_loop(step, args)) {
    return false;
  }
  // Such rows end in padding. A decoder's scores do not, but their pitch exceeds a tile's keys.
  const bool padded = args.out.row_step == round_up(args.lanes, kMostLanes);
  const auto width = static_cast<int>(round_up(args.lanes, padded ? kMostLanes : kLanes));
  const auto is_flat = [&](const Strided& values) FLEXATTN_INLINE {
    return values.lane_step == 1 && (values.row_step == width || args.rows == 1);
  };
  alignas(kCacheLine) Long room[4][kPiece];
  for (Span rows; rows.end < args.rows;) {
    rows = {rows.end, std::min<std::int64_t>(rows.end + kPiece / width, args.rows)};
    const auto first = static_cast<int>(rows.begin);
    const bool in_place = step.wide_result && is_flat(args.out);
    Piece piece{in_place ? &args.out.at<Long>(first, 0) : room[3],
                {},
                static_cast<int>(rows.size()) * width};
    for (int i = 0; i < 3; ++i) {
      const Strided& values = args.in[i];
      if (i >= step.inputs) {
        piece.in[i] = piece.in[0];
      } else if (step.wide[i] && is_flat(values)) {
        piece.in[i] = &values.at<Long>(first, 0);
      } else {
        piece.in[i] = room[i];
        if (first == 0 || values.row_step != 0) {
          (step.wide[i] ? lay_flat<Long> : lay_flat<std::int32_t>)(values, rows, width, room[i]);
        }
      }
    }
    if (step.op == expr::Op::cast) {
      (step.type == expr::Type::float32 ? put_rows<float> : put_rows<double>)(piece.in[0], rows,
                                                                              width, args.out);
      continue;
    }
    compute(step.op, piece);
    if (!in_place) {
      (step.wide_result ? put_rows<Long> : put_rows<std::int32_t>)(piece.out, rows, width,
                                                                   args.out);
    }
  }
  return true;
}

}  // namespace flexattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
