#include "expr/scope.h"

#include <algorithm>
#include <array>
#include <limits>

#include "expr/names.h"
#include "expr/operations.h"
#include "flexattn/mods.h"

namespace flexattn::expr {
namespace {

using detail::Fn;

// clamp(x, min, max), where either bound may be a keyword or be left out.
Expr call_clamp(std::span<const Argument> arguments, Language language) {
  constexpr std::array<std::string_view, 3> kParameters = {"input", "min", "max"};
  std::array<const Expr*, 3> given = {};
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const std::string_view keyword = arguments[i].keyword.text;
    const std::size_t slot =
        keyword.empty() ? i : std::ranges::find(kParameters, keyword) - kParameters.begin();
    if (slot >= given.size() || given[slot] != nullptr) {
      given = {};
      break;
    }
    given[slot] = &arguments[i].value;
  }
  if (given[0] == nullptr || arguments.size() < 2) {
    fail(ErrorCode::bad_expression, "clamp takes a value, then min, max or both");
  }
  const auto bounded = [&](const Expr& x, Fn fn, const Expr* bound) {
    return bound != nullptr ? record(fn, language, {x, *bound}) : x;
  };
  return bounded(bounded(*given[0], Fn::max, given[1]), Fn::min, given[2]);
}

// Those with the most arguments first.
std::string function_names() {
  std::string names = "clamp";
  for (const int arity : {3, 2, 1}) {
    for (const Form& form : forms()) {
      for (const std::string_view name : {form.syntax.function, form.syntax.synonym}) {
        names += form.arity == arity && !name.empty() ? concat(", ", name) : "";
      }
    }
  }
  return names + ", float";
}

const Form& find_function(std::string_view name) {
  const auto found = std::ranges::find_if(forms(), [&](const Form& form) {
    return form.syntax.function == name || form.syntax.synonym == name;
  });
  if (found == forms().end()) {
    fail(ErrorCode::bad_expression, "unknown function ", in_quotes(name),
         "; available: ", function_names());
  }
  return *found;
}

}  // namespace

Scope::Scope(std::span<const Captured> captures, bool has_score) {
  for (const Captured& captured : captures) {
    if (!captured.name().empty()) {
      tables_.emplace(captured.name(), &captured);
    }
  }
  const detail::Leaves at = detail::leaves();
  values_ = {{"b", at.b},
             {"h", at.h},
             {"q", at.q},
             {"kv", at.kv},
             {"q_idx", at.q},
             {"kv_idx", at.kv},
             {"True", true},
             {"False", false},
             {"inf", std::numeric_limits<double>::infinity()},
             {"nan", std::numeric_limits<double>::quiet_NaN()}};
  if (has_score) {
    values_.emplace("score", at.score);
  }
}

const Captured* Scope::table(const Token& name, bool indexed) const {
  const auto [first, last] = tables_.equal_range(name.text);
  if (first == last) {
    return nullptr;
  }
  const Captured* found = first->second;
  if (std::any_of(first, last, [&](const auto& entry) { return *entry.second != *found; })) {
    fail_at(name, "more than one captured tensor is named ", in_quotes(name.text));
  }
  if (!indexed && values_.contains(name.text)) {
    fail_at(name, in_quotes(name.text),
            " is both a built-in name and a captured tensor; rename the tensor");
  }
  return found;
}

Expr Scope::value(const Token& name) const {
  const auto found = values_.find(name.text);
  if (found != values_.end()) {
    return found->second;
  }
  if (name.text == "score") {
    fail_at(name, "a mask mod cannot use score");
  }
  fail_at(name, "unknown name ", in_quotes(name.text), "; available: ", available());
}

void Scope::bind(const Token& name, const Expr& value) {
  if (is_reserved(name.text) || tables_.contains(name.text) ||
      !values_.emplace(name.text, value).second) {
    fail_at(name, in_quotes(name.text), " already has a meaning, and cannot be assigned");
  }
}

std::string Scope::available() const {
  constexpr std::size_t kMaxListed = 20;
  std::string list = values_.contains("score") ? "score, b, h, q, kv" : "b, h, q, kv";
  std::size_t listed = 0;
  for (const auto& [name, captured] : tables_) {
    if (listed == kMaxListed) {
      return concat(list, " and ", tables_.size() - listed, " more");
    }
    list += concat(listed++ == 0 ? ", and the tables " : ", ", in_quotes(name));
  }
  return list;
}

Expr call_function(std::string_view name, std::span<const Argument> arguments, bool is_method,
                   Language language) {
  if (name == "clamp") {
    return call_clamp(arguments, language);
  }
  const Form& function = find_function(name == "float" ? "float32" : name);
  for (const Argument& argument : arguments) {
    if (!argument.keyword.text.empty()) {
      fail(ErrorCode::bad_expression, name, " takes no keyword ", in_quotes(argument.keyword.text));
    }
  }
  const bool variadic = name == "min" || name == "max";
  if (variadic ? std::ssize(arguments) < function.arity : std::ssize(arguments) != function.arity) {
    fail(ErrorCode::bad_expression, name, " takes ", variadic ? "at least " : "", function.arity,
         function.arity == 1 ? " argument" : " arguments", ", not ", arguments.size());
  }
  // PyTorch's x.float() is a float32, but Python's float(x) loses nothing.
  if (name == "float" && !is_method && language != Language::pytorch) {
    return as_float(arguments[0].value, language);
  }
  const auto operand = [&](int i) { return i < function.arity ? arguments[i].value : Expr(); };
  Expr result = record(function.fn, language, {operand(0), operand(1), operand(2)});
  for (const Argument& extra : arguments.subspan(function.arity)) {
    result = record(function.fn, language, {result, extra.value});
  }
  return result;
}

}  // namespace flexattn::expr
