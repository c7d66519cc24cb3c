#pragma once

/// @file
/// The values that a mod's lambda computes with. Operations on them record an expression.

#include <array>
#include <concepts>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <type_traits>

#include "flexattn/export.h"
#include "flexattn/tensor.h"

namespace flexattn {

namespace expr {
struct Term;
}

namespace detail {
struct Access;
struct CapturedState;
struct Tracer;

template <class...>
inline constexpr bool kNever = false;
}  // namespace detail

/// Mixed operands are promoted from boolean to int64 to float32 to float64.
enum class ExprType {
  boolean,  ///< What a comparison gives, and a mask mod must.
  int64,    ///< Positions, and the elements of integer tables.
  float32,  ///< The score, and the elements of narrower float tables.
  row,      ///< The last dimension of a captured tensor, which only `dot` takes.
  float64,  ///< The elements of f64 tables.
};

/// A traced value. Immutable and cheap to copy. Operations throw Error(bad_expression) if types do
/// not fit, and Error(limit_exceeded) for a chain of more than 1024 of them.
///
/// The width of a float follows from what it is made of:
///
/// - From a float64 table, or from an integer table as in `ids[q] / 60`, it is float64.
/// - From the score or a narrower table, and neither of those, it is float32.
/// - From positions and literals alone, it is as wide as the floats that it meets, and otherwise
///   float32. With a literal past 2^20 it is float64, rounded if it meets a float32.
///
/// Float64 costs time only where it can matter. `score + slopes[h] * (kv - q)` rounds a float64
/// slope and does the rest in float32, whereas a difference, a comparison or an index stays in
/// float64. A finite bias that is too large for float32 becomes the largest float32.
///
/// A float that does not depend on the score, and feeds a comparison, `floor`, `floor_div`, `%` or
/// a cast to integer, is rounded after each operation and never approximated. Every backend
/// therefore hides the same keys and reads the same entries. The exception is a function such as
/// `log` in float64, whose last bit may differ on a GPU.
class FLEXATTN_API Expr {
 public:
  /// No value yet: using it is an error.
  Expr() = default;

  /// A constant. Integers become int64. A float takes the width of the floats that it meets.
  template <class T>
    requires std::is_arithmetic_v<T>
  Expr(T value) {
    if constexpr (std::is_same_v<T, bool>) {
      set_constant(ExprType::boolean, value ? 1 : 0, 0);
    } else if constexpr (std::is_integral_v<T>) {
      set_constant(ExprType::int64, static_cast<std::int64_t>(value), static_cast<double>(value));
    } else {
      set_constant(ExprType::float32, 0, static_cast<double>(value));
    }
  }

  /// The type that its operands give it.
  ExprType type() const;

  /// Does not compile: use `where`.
  template <class T = void>
  explicit operator bool() const {
    static_assert(detail::kNever<T>,
                  "a traced value differs between positions, so `if`, `?:` and std::min cannot "
                  "branch on it: use flexattn::where(condition, a, b)");
    return false;
  }

 private:
  friend struct detail::Tracer;
  void set_constant(ExprType type, std::int64_t integer, double real);

  std::shared_ptr<const expr::Term> term_;
};

/// An Expr that the compiler knows to be an integer: b, h, q, kv, and integer arithmetic on them.
/// Declare a variable as Expr if it will later hold a float or a boolean.
class FLEXATTN_API IntExpr : public Expr {
 public:
  IntExpr() = default;
  template <std::integral T>
  IntExpr(T value) : Expr(static_cast<std::int64_t>(value)) {}
  /// Throws unless `value` is an integer. `to_int` converts.
  explicit IntExpr(const Expr& value);
};

/// A tensor that a mod reads: `table(h, kv - q)`. Copies are the same capture.
///
/// It views `values` as a Tensor does: a vector passed by name is borrowed, and must outlive the
/// mods that read it; a moved one is owned.
class FLEXATTN_API Captured {
 public:
  /// `name` is what text calls it. It also appears in printed mods and in errors.
  explicit Captured(Tensor values, std::string name = {});

  /// The view that it was made with.
  const Tensor& values() const;
  /// Empty if it was given none.
  const std::string& name() const { return name_; }

  /// The element at one integer index per dimension; a negative index counts from the end.
  /// Without the last index, the row that `dot` takes.
  template <std::convertible_to<Expr>... Index>
  Expr operator()(const Index&... indices) const {
    return read(std::array<Expr, sizeof...(Index)>{Expr(indices)...});
  }
  /// The same as a call, for a number of indices that is known only at run time.
  Expr read(std::span<const Expr> indices) const;

  /// Whether one is a copy of the other.
  bool operator==(const Captured& other) const { return state_ == other.state_; }

 private:
  friend struct detail::Tracer;
  std::shared_ptr<const detail::CapturedState> state_;
  std::string name_;
};

namespace detail {

// Users' binaries hold these numbers: add new ones at the end.
// clang-format off
enum class Fn {
  neg, abs, add, sub, mul, div, true_div, floor_div, mod, pow, min, max,
  bit_not, bit_and, bit_or, bit_xor, shift_left, shift_right, logical_not, logical_and, logical_or,
  less, less_equal, greater, greater_equal, equal, not_equal, where, dot,
  floor, exp, exp2, log, log2, sqrt, tanh, sigmoid, sin, cos, to_bool, to_int, to_float,
  to_double, stop_gradient, int_pow,
  tan, asin, acos, atan, sinh, cosh, asinh, acosh, atanh, erf, erfc, log1p, expm1, atan2, hypot,
};
// clang-format on

// Promotes and checks the operands, and records the operation.
FLEXATTN_API Expr call(Fn fn, const Expr& x, const Expr& y = {}, const Expr& z = {});

template <class T>
concept Traced = std::derived_from<T, Expr>;
template <class T>
concept Operand = Traced<T> || std::is_arithmetic_v<T>;
template <class X, class Y>
concept Operands = Operand<X> && Operand<Y> && (Traced<X> || Traced<Y>);
template <class T>
concept Integer = std::same_as<T, IntExpr> || (std::integral<T> && !std::same_as<T, bool>);

// The static type of arithmetic on these operands.
template <class... T>
using Result = std::conditional_t<(Integer<T> && ...), IntExpr, Expr>;

}  // namespace detail

#define FLEXATTN_BINARY(name, fn, ...)                      \
  template <class X, class Y>                               \
    requires detail::Operands<X, Y>                         \
  __VA_ARGS__ name(const X& x, const Y& y) {                \
    return __VA_ARGS__(detail::call(detail::Fn::fn, x, y)); \
  }

///@{
/// Integers are 64-bit and wrap. `floor_div` and `%` round down, as in Python. `min` and `max` give
/// NaN if either operand is NaN. The product, `min` and `max` of two booleans are booleans, and
/// their sum is an integer.
FLEXATTN_BINARY(operator+, add, detail::Result<X, Y>)
FLEXATTN_BINARY(operator-, sub, detail::Result<X, Y>)
FLEXATTN_BINARY(operator*, mul, detail::Result<X, Y>)
FLEXATTN_BINARY(operator%, mod, detail::Result<X, Y>)
FLEXATTN_BINARY(floor_div, floor_div, detail::Result<X, Y>)
FLEXATTN_BINARY(min, min, detail::Result<X, Y>)
FLEXATTN_BINARY(max, max, detail::Result<X, Y>)
///@}

///@{
/// Bitwise on integers; `&`, `|` and `^` are also logical on booleans. A shift count outside 0 to
/// 63 shifts every bit out, which leaves 0, or -1 for `>>` on a negative.
FLEXATTN_BINARY(operator&, bit_and, detail::Result<X, Y>)
FLEXATTN_BINARY(operator|, bit_or, detail::Result<X, Y>)
FLEXATTN_BINARY(operator^, bit_xor, detail::Result<X, Y>)
FLEXATTN_BINARY(operator<<, shift_left, detail::Result<X, Y>)
FLEXATTN_BINARY(operator>>, shift_right, detail::Result<X, Y>)
///@}

///@{
/// Logic on booleans. A fault in one operand is harmless if the other decides the result.
FLEXATTN_BINARY(operator&&, logical_and, Expr)
FLEXATTN_BINARY(operator||, logical_or, Expr)
///@}
///@{
/// A comparison, which gives a traced boolean.
FLEXATTN_BINARY(operator<, less, Expr)
FLEXATTN_BINARY(operator<=, less_equal, Expr)
FLEXATTN_BINARY(operator>, greater, Expr)
FLEXATTN_BINARY(operator>=, greater_equal, Expr)
FLEXATTN_BINARY(operator==, equal, Expr)
FLEXATTN_BINARY(operator!=, not_equal, Expr)
///@}

#undef FLEXATTN_BINARY

/// Float division. Two integers are refused, since C++ and Python disagree about the result.
template <class X, class Y>
  requires detail::Operands<X, Y>
Expr operator/(const X& x, const Y& y) {
  static_assert(!(detail::Integer<X> && detail::Integer<Y>),
                "`/` on two integers is ambiguous: use flexattn::floor_div(a, b) for an integer, "
                "or flexattn::true_div(a, b) for a float");
  return detail::call(detail::Fn::div, x, y);
}

#define FLEXATTN_ASSIGNMENT(name, op)            \
  template <detail::Traced X, detail::Operand Y> \
  X& name(X& x, const Y& y) {                    \
    return x = X(x op y);                        \
  }

///@{
/// Makes the variable stand for the operation's result. Its copies stay as they are.
FLEXATTN_ASSIGNMENT(operator+=, +)
FLEXATTN_ASSIGNMENT(operator-=, -)
FLEXATTN_ASSIGNMENT(operator*=, *)
FLEXATTN_ASSIGNMENT(operator/=, /)
FLEXATTN_ASSIGNMENT(operator%=, %)
FLEXATTN_ASSIGNMENT(operator&=, &)
FLEXATTN_ASSIGNMENT(operator|=, |)
FLEXATTN_ASSIGNMENT(operator^=, ^)
FLEXATTN_ASSIGNMENT(operator<<=, <<)
FLEXATTN_ASSIGNMENT(operator>>=, >>)
///@}

#undef FLEXATTN_ASSIGNMENT

template <detail::Traced X>
X operator+(const X& x) {
  return x;
}
template <detail::Traced X>
X operator-(const X& x) {
  return X(detail::call(detail::Fn::neg, x));
}
/// Flips an integer's bits, or negates a boolean.
template <detail::Traced X>
X operator~(const X& x) {
  return X(detail::call(detail::Fn::bit_not, x));
}
/// Negates a boolean.
template <detail::Traced X>
Expr operator!(const X& x) {
  return detail::call(detail::Fn::logical_not, x);
}
/// The magnitude, of the same type.
template <detail::Traced X>
X abs(const X& x) {
  return X(detail::call(detail::Fn::abs, x));
}

/// `x` where the boolean `condition` holds, else `y`. The other side may read out of range.
template <detail::Operand X, detail::Operand Y>
detail::Result<X, Y> where(const Expr& condition, const X& x, const Y& y) {
  return detail::Result<X, Y>(detail::call(detail::Fn::where, condition, x, y));
}

/// min(max(x, low), high)
template <detail::Operand X, detail::Operand Low, detail::Operand High>
detail::Result<X, Low, High> clamp(const X& x, const Low& low, const High& high) {
  return detail::Result<X, Low, High>(min(max(Expr(x), low), high));
}

/// Python's `/`: a float, whatever the operands are.
inline Expr true_div(const Expr& x, const Expr& y) {
  return detail::call(detail::Fn::true_div, x, y);
}
/// An integer for two integers, unless the exponent is written as a negative, like `-(h + 1)`. If
/// an integer power meets a negative exponent all the same, the call ends in Error(mod_fault).
inline Expr pow(const Expr& x, const Expr& y) { return detail::call(detail::Fn::pow, x, y); }
/// Of two captured rows of one length, as a float: `dot(q_extra(b, h, q), k_extra(b, kv))`.
inline Expr dot(const Expr& x, const Expr& y) { return detail::call(detail::Fn::dot, x, y); }

/// Rounds down. A float stays a float.
inline Expr floor(const Expr& x) { return detail::call(detail::Fn::floor, x); }
/// 1 / (1 + exp(-x))
inline Expr sigmoid(const Expr& x) { return detail::call(detail::Fn::sigmoid, x); }

///@{
/// The function of this name in the C library. It gives a float, whatever its operands are.
inline Expr exp(const Expr& x) { return detail::call(detail::Fn::exp, x); }
inline Expr exp2(const Expr& x) { return detail::call(detail::Fn::exp2, x); }
inline Expr log(const Expr& x) { return detail::call(detail::Fn::log, x); }
inline Expr log2(const Expr& x) { return detail::call(detail::Fn::log2, x); }
inline Expr sqrt(const Expr& x) { return detail::call(detail::Fn::sqrt, x); }
inline Expr tanh(const Expr& x) { return detail::call(detail::Fn::tanh, x); }
inline Expr sin(const Expr& x) { return detail::call(detail::Fn::sin, x); }
inline Expr cos(const Expr& x) { return detail::call(detail::Fn::cos, x); }
inline Expr tan(const Expr& x) { return detail::call(detail::Fn::tan, x); }
inline Expr asin(const Expr& x) { return detail::call(detail::Fn::asin, x); }
inline Expr acos(const Expr& x) { return detail::call(detail::Fn::acos, x); }
inline Expr atan(const Expr& x) { return detail::call(detail::Fn::atan, x); }
inline Expr sinh(const Expr& x) { return detail::call(detail::Fn::sinh, x); }
inline Expr cosh(const Expr& x) { return detail::call(detail::Fn::cosh, x); }
inline Expr asinh(const Expr& x) { return detail::call(detail::Fn::asinh, x); }
inline Expr acosh(const Expr& x) { return detail::call(detail::Fn::acosh, x); }
inline Expr atanh(const Expr& x) { return detail::call(detail::Fn::atanh, x); }
inline Expr erf(const Expr& x) { return detail::call(detail::Fn::erf, x); }
inline Expr erfc(const Expr& x) { return detail::call(detail::Fn::erfc, x); }
inline Expr log1p(const Expr& x) { return detail::call(detail::Fn::log1p, x); }
inline Expr expm1(const Expr& x) { return detail::call(detail::Fn::expm1, x); }
inline Expr atan2(const Expr& y, const Expr& x) { return detail::call(detail::Fn::atan2, y, x); }
inline Expr hypot(const Expr& x, const Expr& y) { return detail::call(detail::Fn::hypot, x, y); }
///@}

/// Whether `x` is not zero.
inline Expr to_bool(const Expr& x) { return detail::call(detail::Fn::to_bool, x); }
/// Truncates and saturates; NaN gives 0.
inline IntExpr to_int(const Expr& x) { return IntExpr(detail::call(detail::Fn::to_int, x)); }
/// Rounds to float32.
inline Expr to_float(const Expr& x) { return detail::call(detail::Fn::to_float, x); }
/// Converts to float64.
inline Expr to_double(const Expr& x) { return detail::call(detail::Fn::to_double, x); }

/// The value of `x`, through which no gradient flows.
inline Expr stop_gradient(const Expr& x) { return detail::call(detail::Fn::stop_gradient, x); }

}  // namespace flexattn
