#pragma once

// Flags whose value is one of a few names.

#include <initializer_list>
#include <optional>
#include <string>

#include "core/check.h"
#include "flexattn/execution.h"
#include "io/printable.h"

namespace flexattn::cli {

template <class Enum>
Enum parse_choice(const char* flag, const std::string& text, std::initializer_list<Enum> choices) {
  std::string names;
  for (const Enum choice : choices) {
    if (to_string(choice) == text) {
      return choice;
    }
    names += concat(names.empty() ? "" : ", ", choice);
  }
  fail(ErrorCode::invalid_argument, flag, " must be one of ", names, ", not ", io::quote(text));
}

inline GemmProvider parse_gemm(const std::optional<std::string>& text) {
  return parse_choice("--gemm", text.value_or("automatic"),
                      {GemmProvider::automatic, GemmProvider::builtin, GemmProvider::onednn});
}

}  // namespace flexattn::cli
