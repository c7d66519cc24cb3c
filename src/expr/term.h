#pragma once

// What an Expr holds: a typed expression as it was written, with its casts made explicit.

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "expr/graph.h"
#include "flexattn/expr.h"

namespace flexattn::expr {

// The longest chain of operations.
inline constexpr int kMaxDepth = 1024;

struct Term {
  Op op = Op::constant;
  Type type = Type::boolean;
  int depth = 0;
  Value constant = {};
  std::optional<Captured> table = {};
  std::vector<Expr> args = {};
  // What stands in place of a score mod's result if the inputs are float64. See expr/widen.h.
  std::optional<Expr> for_float64 = {};

  // The rest is for the typing rules.

  // The same value in float64, of a float32 that has no width of its own yet, or of an integer
  // constant whose true value does not fit 64 bits.
  std::optional<Expr> wide = {};
  bool large = false;       // It is made from a literal that leaves float32 few bits to spare.
  bool from_table = false;  // An integer that is made from a table's, or from a float64.
  bool negative = false;    // An integer that is written as a negative, like -(h + 1).

  Term* next_to_free = nullptr;
};

std::string_view to_string(Type type);

// Throws if `value` is empty.
const Term& term_of(const Expr& value);

Expr make_constant(Type type, Value value);
// A float without a width.
Expr make_literal(double value);
// `value` is the integer's true value, roughly, of which `wrapped` has the last 64 bits.
Expr make_integer_literal(std::int64_t wrapped, double value);
// Whether `value` is such an integer, and the two differ.
bool is_oversize(const Expr& value);

// A float without a width, from its two versions.
Expr make_widthless(const Expr& narrow, const Expr& wide, bool large);
// A float32 that stays one.
Expr with_fixed_width(const Expr& value);

// `value`, with that `Term::for_float64`.
Expr with_float64_form(const Expr& value, const Expr& form);

// Takes operands that have the types which `op` needs. Operations on constants are folded.
Expr make_term(Op op, Type type, std::span<const Expr> args,
               std::optional<Captured> table = std::nullopt);

// `value` as a `type`. Throws if it is a row.
Expr convert(const Expr& value, Type type);

// The type of `value`. Throws if it is a row, which stands for a read with an index missing.
Type scalar_type(const Expr& value);

// `value` itself. Throws unless it is a boolean.
Expr as_mask(const Expr& value);

// The same capture under another name.
Captured renamed(Captured captured, std::string name);

}  // namespace flexattn::expr
