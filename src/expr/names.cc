#include "expr/names.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "core/check.h"

namespace flexattn::expr {
namespace {

using detail::Fn;

constexpr auto kFunctions = std::to_array<Function>({
    {"where", Fn::where, 3},
    {"min", Fn::min, 2},
    {"max", Fn::max, 2},
    {"minimum", Fn::min, 2},
    {"maximum", Fn::max, 2},
    {"abs", Fn::abs, 1},
    {"floor", Fn::floor, 1},
    {"exp", Fn::exp, 1},
    {"exp2", Fn::exp2, 1},
    {"log", Fn::log, 1},
    {"log2", Fn::log2, 1},
    {"sqrt", Fn::sqrt, 1},
    {"pow", Fn::pow, 2},
    {"tanh", Fn::tanh, 1},
    {"sigmoid", Fn::sigmoid, 1},
    {"sin", Fn::sin, 1},
    {"cos", Fn::cos, 1},
    {"dot", Fn::dot, 2},
    {"bool", Fn::to_bool, 1},
    {"int", Fn::to_int, 1},
    {"long", Fn::to_int, 1},
    {"float", Fn::to_float, 1},
    {"floor_div", Fn::floor_div, 2},
    {"logical_and", Fn::logical_and, 2},
    {"logical_or", Fn::logical_or, 2},
    {"logical_not", Fn::logical_not, 1},
});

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

std::span<const Function> functions() { return kFunctions; }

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
