// The typing rules: which node, on which casts, each public operation records.

#include <algorithm>
#include <array>

#include "core/check.h"
#include "expr/term.h"

namespace flexattn {
namespace expr {
namespace {

using detail::Fn;

Type common_type(const Expr& x, const Expr& y, Type at_least) {
  return std::max({scalar_type(x), scalar_type(y), at_least});
}

Expr unary(Op op, const Expr& x, Type at_least) {
  const Type type = std::max(scalar_type(x), at_least);
  return make_term(op, type, std::array{convert(x, type)});
}

Expr binary(Op op, const Expr& x, const Expr& y, Type at_least) {
  const Type type = common_type(x, y, at_least);
  return make_term(op, type, std::array{convert(x, type), convert(y, type)});
}

Expr comparison(Op op, const Expr& x, const Expr& y) {
  const Type type = common_type(x, y, Type::int64);
  return make_term(op, Type::boolean, std::array{convert(x, type), convert(y, type)});
}

// On two booleans, a product, minimum or maximum is a boolean again.
Expr numeric_or_logical(Op numeric, Op logical, const Expr& x, const Expr& y) {
  const bool booleans = common_type(x, y, Type::boolean) == Type::boolean;
  return binary(booleans ? logical : numeric, x, y, Type::boolean);
}

void refuse_floats(const char* symbol, const Expr& x, const Expr& y) {
  if (common_type(x, y, Type::boolean) == Type::float32) {
    fail(ErrorCode::bad_expression, "'", symbol, "' takes booleans or integers, not a float");
  }
}

Expr bitwise(Op op, const char* symbol, const Expr& x, const Expr& y, Type at_least) {
  refuse_floats(symbol, x, y);
  return binary(op, x, y, at_least);
}

Expr logical(Op op, const Expr& x, const Expr& y) {
  return binary(op, convert(x, Type::boolean), convert(y, Type::boolean), Type::boolean);
}

Expr divide(const Expr& x, const Expr& y) {
  if (common_type(x, y, Type::boolean) != Type::float32) {
    fail(ErrorCode::bad_expression,
         "`/` on two integers is ambiguous: use flexattn::floor_div(a, b) for an integer, or "
         "flexattn::true_div(a, b) for a float");
  }
  return binary(Op::div, x, y, Type::float32);
}

Expr power(const Expr& x, const Expr& y) {
  const Term& exponent = term_of(y);
  const bool fraction = exponent.op == Op::constant && exponent.constant.i < 0;
  return binary(Op::pow, x, y, fraction ? Type::float32 : Type::int64);
}

Expr select(const Expr& condition, const Expr& x, const Expr& y) {
  if (scalar_type(condition) != Type::boolean) {
    fail(ErrorCode::bad_expression, "the condition of where must be a boolean, not ",
         scalar_type(condition), ": compare it with 0");
  }
  const Type type = common_type(x, y, Type::boolean);
  return make_term(Op::where, type, std::array{condition, convert(x, type), convert(y, type)});
}

std::int64_t row_length(const Expr& row) {
  const Term& term = term_of(row);
  if (term.type != Type::row || !term.table) {
    fail(ErrorCode::bad_expression, "dot takes table rows (reads without the last index), not ",
         term.type);
  }
  return term.table->values().size(-1);
}

Expr dot_rows(const Expr& x, const Expr& y) {
  if (row_length(x) != row_length(y)) {
    fail(ErrorCode::bad_expression, "dot takes rows of one length, not ", row_length(x), " and ",
         row_length(y));
  }
  return make_term(Op::dot, Type::float32, std::array{x, y});
}

Expr record(Fn fn, const Expr& x, const Expr& y, const Expr& z) {
  switch (fn) {
    case Fn::neg:
      return unary(Op::neg, x, Type::int64);
    case Fn::abs:
      return unary(Op::abs, x, Type::int64);
    case Fn::add:
      return binary(Op::add, x, y, Type::int64);
    case Fn::sub:
      return binary(Op::sub, x, y, Type::int64);
    case Fn::mul:
      return numeric_or_logical(Op::mul, Op::bit_and, x, y);
    case Fn::div:
      return divide(x, y);
    case Fn::true_div:
      return binary(Op::div, x, y, Type::float32);
    case Fn::floor_div:
      return binary(Op::floor_div, x, y, Type::int64);
    case Fn::mod:
      return binary(Op::mod, x, y, Type::int64);
    case Fn::pow:
      return power(x, y);
    case Fn::min:
      return numeric_or_logical(Op::min, Op::bit_and, x, y);
    case Fn::max:
      return numeric_or_logical(Op::max, Op::bit_or, x, y);
    case Fn::bit_not:
      refuse_floats("~", x, x);
      return unary(Op::bit_not, x, Type::boolean);
    case Fn::bit_and:
      return bitwise(Op::bit_and, "&", x, y, Type::boolean);
    case Fn::bit_or:
      return bitwise(Op::bit_or, "|", x, y, Type::boolean);
    case Fn::bit_xor:
      return bitwise(Op::bit_xor, "^", x, y, Type::boolean);
    case Fn::shift_left:
      return bitwise(Op::shift_left, "<<", x, y, Type::int64);
    case Fn::shift_right:
      return bitwise(Op::shift_right, ">>", x, y, Type::int64);
    case Fn::logical_not:
      return unary(Op::bit_not, convert(x, Type::boolean), Type::boolean);
    case Fn::logical_and:
      return logical(Op::bit_and, x, y);
    case Fn::logical_or:
      return logical(Op::bit_or, x, y);
    case Fn::less:
      return comparison(Op::less, x, y);
    case Fn::less_equal:
      return comparison(Op::less_equal, x, y);
    case Fn::greater:
      return comparison(Op::less, y, x);
    case Fn::greater_equal:
      return comparison(Op::less_equal, y, x);
    case Fn::equal:
      return comparison(Op::equal, x, y);
    case Fn::not_equal:
      return comparison(Op::not_equal, x, y);
    case Fn::where:
      return select(x, y, z);
    case Fn::dot:
      return dot_rows(x, y);
    case Fn::floor:
      return scalar_type(x) == Type::float32 ? unary(Op::floor, x, Type::float32)
                                             : convert(x, Type::int64);
    case Fn::exp:
      return unary(Op::exp, x, Type::float32);
    case Fn::exp2:
      return unary(Op::exp2, x, Type::float32);
    case Fn::log:
      return unary(Op::log, x, Type::float32);
    case Fn::log2:
      return unary(Op::log2, x, Type::float32);
    case Fn::sqrt:
      return unary(Op::sqrt, x, Type::float32);
    case Fn::tanh:
      return unary(Op::tanh, x, Type::float32);
    case Fn::sigmoid:
      return unary(Op::sigmoid, x, Type::float32);
    case Fn::sin:
      return unary(Op::sin, x, Type::float32);
    case Fn::cos:
      return unary(Op::cos, x, Type::float32);
    case Fn::to_bool:
      return convert(x, Type::boolean);
    case Fn::to_int:
      return convert(x, Type::int64);
    case Fn::to_float:
      return convert(x, Type::float32);
    default:
      break;
  }
  fail(ErrorCode::unsupported, "this version of the library has no operation number ",
       static_cast<int>(fn));
}

}  // namespace
}  // namespace expr

Expr detail::call(Fn fn, const Expr& x, const Expr& y, const Expr& z) {
  return guarded([&] { return expr::record(fn, x, y, z); });
}

}  // namespace flexattn
