#include "expr/typing.h"

#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "core/scalar.h"
#include "expr/operations.h"
#include "expr/term.h"

namespace flexattn {
namespace expr {
namespace {

using detail::Fn;

// The float that an operand asks for. An operation takes the greatest.
enum class Width : std::uint8_t {
  any,        // That of the floats that it meets, or else float32.
  any_large,  // The same, or else float64.
  float32,
  float64,
};

bool is_constant(const Expr& x) { return term_of(x).op == Op::constant; }
bool all_constant(const Call& call) { return std::ranges::all_of(call.operands, is_constant); }

// All operands but the condition of `where`.
std::span<const Expr> values_of(const Call& call) {
  return call.operands.subspan(call.op == Op::where ? 1 : 0);
}

Type common_type(const Call& call, Type at_least = Type::boolean) {
  for (const Expr& x : values_of(call)) {
    at_least = std::max(at_least, scalar_type(x));
  }
  return at_least;
}

Width width_of(const Expr& x, Language language) {
  const Type type = scalar_type(x);
  const Term& term = term_of(x);
  if (is_floating(type) && !term.wide) {
    return type == Type::float64 ? Width::float64 : Width::float32;
  }
  if (language == Language::pytorch) {
    return Width::any;
  }
  if (type == Type::int64 &&
      (term.from_table || (language == Language::numpy && !is_constant(x)))) {
    return Width::float64;
  }
  return term.large ? Width::any_large : Width::any;
}

Width width_of(const Call& call) {
  Width width = Width::any;
  for (const Expr& x : values_of(call)) {
    width = std::max(width, width_of(x, call.language));
  }
  if (width >= Width::float32 || call.language == Language::native || all_constant(call)) {
    return width;
  }
  return call.language == Language::numpy ? Width::float64 : Width::float32;
}

// The operation on its operands as `type`s.
Expr make(const Call& call, Type type, Type result) {
  std::array<Expr, 3> args;
  for (std::size_t i = 0; i < call.operands.size(); ++i) {
    args[i] = call.op == Op::where && i == 0 ? call.operands[i] : convert(call.operands[i], type);
  }
  // A cast stands for its operand becoming a float, which has now happened.
  return call.op == Op::cast ? args[0]
                             : make_term(call.op, result, {args.data(), call.operands.size()});
}

Expr make(const Call& call, Type type) { return make(call, type, type); }

double true_value(const Expr& constant) {
  return term_of(convert(constant, Type::float64)).constant.f;
}

// Python's integers do not wrap, so a result of literals keeps its true value too.
Expr make_integer(const Call& call) {
  Expr result = make(call, Type::int64);
  if (call.language == Language::pytorch || !is_constant(result)) {
    return result;
  }
  const double x = true_value(call.operands.front());
  const double y = true_value(call.operands.back());
  const std::int64_t wrapped = term_of(result).constant.i;
  if (call.op == Op::shift_left) {
    return y < 0 || x == 0 ? result : make_integer_literal(wrapped, x * std::exp2(y));
  }
  const auto real = operation(call.op).meaning.real;
  return real != nullptr ? make_integer_literal(wrapped, real(x, y)) : result;
}

// A literal past 64 bits wraps in sums and products, as any integer does. Elsewhere it is a float.
bool takes_floats(const Call& call) {
  if (is_floating(common_type(call))) {
    return true;
  }
  if (std::ranges::none_of(values_of(call), is_oversize)) {
    return false;
  }
  if (call.op == Op::floor_div || call.op == Op::mod) {
    fail(ErrorCode::bad_expression, "an operand of '", operation(call.op).form.syntax.symbol,
         "' does not fit a 64-bit integer");
  }
  const Shape shape = operation(call.op).shape;
  return shape != Shape::sum && shape != Shape::product && call.op != Op::neg;
}

void refuse_floats(const Call& call) {
  if (is_floating(common_type(call))) {
    fail(ErrorCode::bad_expression, "'",
         call.op == Op::pow ? "int_pow" : operation(call.op).form.syntax.symbol,
         "' takes booleans or integers, not a float");
  }
}

Expr arithmetic_or(Op logical, const Call& call) {
  return common_type(call) == Type::boolean
             ? make({logical, call.language, call.operands}, Type::boolean)
             : typing::arithmetic(call);
}

const Tensor& table_of_row(const Expr& row) {
  const Term& term = term_of(row);
  if (term.type != Type::row || !term.table) {
    fail(ErrorCode::bad_expression, "dot takes table rows (reads without the last index), not ",
         term.type);
  }
  return term.table->values();
}

}  // namespace

Expr typing::arithmetic(const Call& call) {
  return takes_floats(call) ? on_floats(call) : make_integer(call);
}

Expr typing::arithmetic_or_and(const Call& call) { return arithmetic_or(Op::bit_and, call); }
Expr typing::arithmetic_or_or(const Call& call) { return arithmetic_or(Op::bit_or, call); }

Expr typing::power(const Call& call) {
  const Expr& x = call.operands[0];
  const Expr& y = call.operands[1];
  const bool truncates = call.language == Language::pytorch && !is_constant(y);
  if (takes_floats(call) || (term_of(y).negative && !truncates)) {
    return on_floats(call);
  }
  const std::int64_t base = term_of(x).constant.i;
  const bool unit = is_constant(x) && (base == 1 || base == -1) && !is_constant(y);
  if (!unit && !truncates) {
    return make_integer(call);
  }
  // The powers of 1 and -1 depend on the exponent's last bit alone, and are whole for any sign.
  const Expr whole = make({Op::pow, call.language, std::array{x, max(y, y & 1)}}, Type::int64);
  return unit ? whole : where(y < 0 && abs(x) != 1, 0, whole);
}

Expr typing::on_floats(const Call& call) {
  const Width width = width_of(call);
  if (width >= Width::float32) {
    return make(call, width == Width::float64 ? Type::float64 : Type::float32);
  }
  const Expr wide = make(call, Type::float64);
  if (is_constant(wide)) {
    return make_literal(term_of(wide).constant.f);
  }
  const bool large = width == Width::any_large;
  return make_widthless(large ? convert(wide, Type::float32) : make(call, Type::float32), wide,
                        large);
}

Expr typing::cpp_division(const Call& call) {
  if (!is_floating(common_type(call))) {
    fail(ErrorCode::bad_expression,
         "`/` on two integers is ambiguous: use flexattn::floor_div(a, b) for an integer, or "
         "flexattn::true_div(a, b) for a float");
  }
  return on_floats(call);
}

Expr typing::keeping_integers(const Call& call) {
  return is_floating(common_type(call)) ? on_floats(call) : convert(call.operands[0], Type::int64);
}

Expr typing::keeping_type(const Call& call) {
  // A float without a width comes from no table, and not from the score.
  const Expr& x = call.operands[0];
  return is_floating(scalar_type(x)) && !term_of(x).wide ? on_floats(call) : x;
}

Expr typing::bitwise(const Call& call) {
  refuse_floats(call);
  return make(call, common_type(call));
}

Expr typing::on_integers(const Call& call) {
  refuse_floats(call);
  return make_integer(call);
}

Expr typing::logical(const Call& call) { return make(call, Type::boolean); }

Expr typing::comparison(const Call& call) {
  if (!takes_floats(call)) {
    return make(call, Type::int64, Type::boolean);
  }
  const Width width = width_of(call);
  const bool literals = all_constant(call) && call.language != Language::pytorch;
  const bool narrow = width == Width::float32 || (width == Width::any && !literals);
  return make(call, narrow ? Type::float32 : Type::float64, Type::boolean);
}

Expr typing::reversed_comparison(const Call& call) {
  return comparison({call.op, call.language, std::array{call.operands[1], call.operands[0]}});
}

Expr typing::selection(const Call& call) {
  if (const Type type = scalar_type(call.operands[0]); type != Type::boolean) {
    fail(ErrorCode::bad_expression, "the condition of where must be a boolean, not ", type,
         ": compare it with 0");
  }
  return takes_floats(call) ? on_floats(call) : make(call, common_type(call));
}

Expr typing::dot(const Call& call) {
  const Tensor& x = table_of_row(call.operands[0]);
  const Tensor& y = table_of_row(call.operands[1]);
  if (x.size(-1) != y.size(-1)) {
    fail(ErrorCode::bad_expression, "dot takes rows of one length, not ", x.size(-1), " and ",
         y.size(-1));
  }
  const bool doubles = x.dtype() == DType::f64 || y.dtype() == DType::f64;
  const bool integers = is_integer(x.dtype()) || is_integer(y.dtype());
  const Expr sum =
      make_term(Op::dot, doubles || integers ? Type::float64 : Type::float32, call.operands);
  return call.language == Language::pytorch && !doubles ? convert(sum, Type::float32) : sum;
}

Expr as_float(const Expr& x, Language language) {
  return is_floating(scalar_type(x)) ? x : typing::on_floats({Op::cast, language, {&x, 1}});
}

Expr cast_to(const Expr& x, Type type) {
  const Expr value = convert(x, type);
  return type == Type::float32 ? with_fixed_width(value) : value;
}

Expr record(Fn fn, Language language, const std::array<Expr, 3>& operands) {
  if (static_cast<std::size_t>(fn) >= forms().size()) {
    fail(ErrorCode::unsupported, "this version of the library has no operation number ",
         static_cast<int>(fn));
  }
  const Form& form = forms()[static_cast<std::size_t>(fn)];
  return guarded(
      [&] { return form.typing({form.op, language, std::span(operands).first(form.arity)}); });
}

}  // namespace expr

Expr detail::call(Fn fn, const Expr& x, const Expr& y, const Expr& z) {
  return expr::record(fn, expr::Language::native, {x, y, z});
}

}  // namespace flexattn
