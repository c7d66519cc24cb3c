#pragma once

// What the names in mod text stand for. Failures give the column of the name.

#include <map>
#include <span>
#include <string>
#include <string_view>

#include "expr/lexer.h"
#include "expr/typing.h"
#include "flexattn/expr.h"

namespace flexattn::expr {

class Scope {
 public:
  Scope(std::span<const Captured> captures, bool has_score);

  // The capture that `name` means, or null. A leaf cannot be indexed, so `b[q]` reads a capture
  // named b; a bare `b` could then mean either, and is refused.
  const Captured* table(const Token& name, bool indexed) const;
  // A leaf, a constant, or a name that `bind` gave.
  Expr value(const Token& name) const;
  // `name := value`
  void bind(const Token& name, const Expr& value);

 private:
  std::string available() const;

  std::multimap<std::string_view, const Captured*> tables_;
  std::map<std::string_view, Expr> values_;
};

struct Argument {
  Token keyword;  // Of kind `end` for a positional argument.
  Expr value;
};

// Calls the function `name`, or the method of that name on the first argument. Its errors have no
// column.
Expr call_function(std::string_view name, std::span<const Argument> arguments, bool is_method,
                   Language language);

}  // namespace flexattn::expr
