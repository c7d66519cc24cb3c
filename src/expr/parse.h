#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "expr/graph.h"
#include "expr/typing.h"
#include "flexattn/expr.h"

namespace flexattn::expr {

inline constexpr std::size_t kMaxTextBytes = std::size_t{256} * 1024;
// Of brackets, calls and prefix operators.
inline constexpr int kMaxNesting = 100;

// The expression of a mask mod if `type` is boolean, or of a score mod if it is float32.
Expr parse(std::string_view text, std::span<const Captured> captures, Type type, Language language);

}  // namespace flexattn::expr
