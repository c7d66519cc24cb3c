#pragma once

// The words of mod text, which the parser, the printer and the names of captures must agree on.

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "flexattn/expr.h"

namespace flexattn::expr {

constexpr bool is_digit(char c) { return c >= '0' && c <= '9'; }
constexpr bool is_name_char(char c) {
  return is_digit(c) || c == '_' || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
}

bool is_keyword(std::string_view name);
// Whether the bare name has a meaning of its own: a keyword, a leaf or a constant.
bool is_reserved(std::string_view name);

// One identifier per capture: its own name, if that is usable and free.
std::vector<std::string> distinct_names(std::span<const Captured> captures);

}  // namespace flexattn::expr
