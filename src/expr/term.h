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

// The longest chain of operations. Freeing a term recurses this deep; nothing else does.
inline constexpr int kMaxDepth = 1024;

struct Term {
  Op op = Op::constant;
  Type type = Type::boolean;
  int depth = 0;
  Value constant = {};
  std::optional<Captured> table = {};
  std::vector<Expr> args = {};
  double literal = 0;  // A float constant before it was rounded to float32.
};

std::string_view to_string(Type type);

// Throws if `value` is empty.
const Term& term_of(const Expr& value);

Expr make_constant(Type type, Value value);
Expr make_literal(double value);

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
