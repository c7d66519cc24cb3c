#pragma once

// Splits mod text into Python's tokens.

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "core/check.h"

namespace flexattn::expr {

struct Token {
  enum class Kind { end, name, integer, real, string, symbol };

  Kind kind = Kind::end;
  std::string_view text = {};  // A string's has its quotes.
  std::size_t column = 0;      // From 1.
  std::int64_t integer = 0;
  double real = 0;
};

// The first token at or after `offset`. Throws bad_expression if there is something else.
Token read_token(std::string_view text, std::size_t offset);

// In quotes, cut short if long, and on one line whatever it holds.
std::string in_quotes(std::string_view text);

template <class... Parts>
[[noreturn]] void fail_at(const Token& token, const Parts&... parts) {
  fail(ErrorCode::bad_expression, "column ", token.column, ": ", parts...);
}

}  // namespace flexattn::expr
