#pragma once

// Text that calls each operation of the table, so that a new row is tested without further ado.

#include <string>
#include <vector>

#include "core/check.h"
#include "expr/operations.h"

namespace flexattn::test {

// `x` alone is the operand of an operation that takes one.
inline std::string text_of(const expr::Form& form, const std::string& x, const std::string& y) {
  const expr::Syntax& syntax = form.syntax;
  if (syntax.symbol.empty()) {
    return concat(syntax.function, "(", x, form.arity == 1 ? "" : ", " + y, ")");
  }
  return form.arity == 1 ? concat("(", syntax.symbol, " (", x, "))")
                         : concat("((", x, ") ", syntax.symbol, " (", y, "))");
}

// Brings an operand from (0, 8) to where the operation is not NaN.
inline std::string into_domain(expr::Op op, const std::string& x) {
  using enum expr::Op;
  if (op == asin || op == acos || op == atanh || op == tan) {
    return concat("(", x, ") / 8");
  }
  return op == acosh ? concat("(", x, ") + 1") : x;
}

// Every operation that has a meaning of this kind, on these operands.
template <class Function>
std::vector<std::string> calls_of(Function expr::Meaning::* kind, const std::string& x,
                                  const std::string& y) {
  std::vector<std::string> texts;
  for (const expr::Operation& row : expr::kOperations) {
    if (row.meaning.*kind != nullptr) {
      texts.push_back(text_of(row.form, into_domain(row.form.op, x), y));
    }
  }
  return texts;
}

inline std::vector<std::string> float_calls(const std::string& x, const std::string& y) {
  return calls_of(&expr::Meaning::real, x, y);
}

inline std::vector<std::string> integer_calls(const std::string& x, const std::string& y) {
  return calls_of(&expr::Meaning::integer, x, y);
}

}  // namespace flexattn::test
