#include "expr/names.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "core/check.h"

namespace flexattn::expr {
namespace {

constexpr auto kKeywords = std::to_array<std::string_view>({"and", "or", "not", "if", "else"});
constexpr auto kValues = std::to_array<std::string_view>(
    {"score", "b", "h", "q", "kv", "q_idx", "kv_idx", "True", "False", "inf", "nan"});

std::string as_identifier(std::string name) {
  std::ranges::replace_if(name, [](char c) { return !is_name_char(c); }, '_');
  if (name.empty() || is_digit(name[0])) {
    return "table" + name;
  }
  return is_reserved(name) ? name + "_table" : name;
}

}  // namespace

bool is_keyword(std::string_view name) {
  return std::ranges::find(kKeywords, name) != kKeywords.end();
}

bool is_reserved(std::string_view name) {
  return is_keyword(name) || std::ranges::find(kValues, name) != kValues.end();
}

std::vector<std::string> distinct_names(std::span<const Captured> captures) {
  std::vector<std::string> names(captures.size());
  std::set<std::string> taken;
  // Names that are fine as they are go first, so that no made-up name displaces one.
  for (std::size_t i = 0; i < captures.size(); ++i) {
    const std::string& name = captures[i].name();
    if (name == as_identifier(name) && taken.insert(name).second) {
      names[i] = name;
    }
  }
  std::map<std::string, int> tries;
  for (std::size_t i = 0; i < captures.size(); ++i) {
    const std::string stem = as_identifier(captures[i].name());
    while (names[i].empty()) {
      const int count = ++tries[stem];
      const std::string name = count == 1 ? stem : concat(stem, "_", count);
      if (taken.insert(name).second) {
        names[i] = name;
      }
    }
  }
  return names;
}

}  // namespace flexattn::expr
