#pragma once

// The typing rules: which node, on which casts, a call of an operation records.

#include <array>
#include <cstdint>
#include <span>

#include "expr/graph.h"
#include "flexattn/expr.h"

namespace flexattn::expr {

// Whose rules a mod follows. They differ in the float that an integer becomes, and in integer
// powers. In all of them float32 meets float64 as float64, and a literal takes either width.
enum class Language : std::uint8_t {
  // Text and C++. An integer from a table becomes float64. What is made of positions and literals
  // takes the width of the floats that it meets, and is otherwise float32, unless a literal is
  // large.
  native,
  numpy,    // Integers become float64.
  pytorch,  // Integers become float32, and their negative powers are truncated.
};

struct Call {
  Op op;
  Language language;
  std::span<const Expr> operands;
};

// Takes as many of `operands` as `fn` has.
Expr record(detail::Fn fn, Language language, const std::array<Expr, 3>& operands);

// Python's `float(x)`: a float stays as it is, and anything else becomes what `x * 1.0` would.
Expr as_float(const Expr& x, Language language);

// `x` as a `type`. A float then has that width for good.
Expr cast_to(const Expr& x, Type type);

// The rules that rows of the table choose from.
namespace typing {

// Integers, or floats if an operand is one.
Expr arithmetic(const Call& call);
// The same, but on two booleans it is their `&`, or their `|`.
Expr arithmetic_or_and(const Call& call);
Expr arithmetic_or_or(const Call& call);
Expr power(const Call& call);
Expr on_floats(const Call& call);
// The same, but two integers are refused.
Expr cpp_division(const Call& call);
// On floats. Anything else is given back as an integer, or as it is.
Expr keeping_integers(const Call& call);
Expr keeping_type(const Call& call);
// Booleans or integers.
Expr bitwise(const Call& call);
Expr on_integers(const Call& call);
// Anything, as booleans.
Expr logical(const Call& call);
Expr comparison(const Call& call);
Expr reversed_comparison(const Call& call);
Expr selection(const Call& call);
Expr dot(const Call& call);

template <Type kType>
Expr cast(const Call& call) {
  return cast_to(call.operands[0], kType);
}

}  // namespace typing
}  // namespace flexattn::expr
