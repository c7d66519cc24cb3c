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
  std::string_view text = {};    // A string's has its quotes.
  std::string_view before = {};  // All the text before it.
  std::int64_t integer = 0;
  double real = 0;

  std::size_t end() const { return before.size() + text.size(); }
};

// The first token at or after `offset`. Throws bad_expression if there is something else.
Token read_token(std::string_view text, std::size_t offset);

// "column 7", or past the first line "line 2, column 7". Both count from 1.
std::string place_of(const Token& token);

// In quotes, cut short if long, and on one line whatever it holds.
std::string in_quotes(std::string_view text);

template <class... Parts>
[[noreturn]] void fail_at(const Token& token, const Parts&... parts) {
  fail(ErrorCode::bad_expression, place_of(token), ": ", parts...);
}

}  // namespace flexattn::expr
