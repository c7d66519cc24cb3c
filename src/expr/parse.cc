// Python's expression grammar, by operator precedence. What is unfinished waits in a list, not on
// the call stack, so deep text takes no more of a thread's stack than flat text.

#include "expr/parse.h"

#include <algorithm>
#include <charconv>
#include <optional>
#include <utility>
#include <vector>

#include "expr/lexer.h"
#include "expr/names.h"
#include "expr/operations.h"
#include "expr/scope.h"
#include "expr/term.h"

namespace flexattn::expr {
namespace {

using detail::Fn;
using Kind = Token::Kind;

constexpr std::string_view kPrecedenceHint =
    "'&', '|' and '^' bind tighter than comparisons: put each comparison in parentheses, as in "
    "(q >= kv) & (q - kv < 8)";

// Runs a step whose errors have no column yet, and gives them that of `token`.
template <class Step>
Expr located(const Token& token, const Step& step) {
  try {
    return step();
  } catch (const Error& error) {
    fail(error.code(), place_of(token), ": ", error.what());
  }
}

// A finished part of the text.
struct Operand {
  Expr value;
  // What it takes to notice `q >= kv & x`. Of a comparison, they describe its right side.
  Token bitwise = {};  // Its outermost operator, if that is bitwise and not in parentheses.
  bool mixed = false;  // That operator joins a boolean and an integer.
  std::optional<Expr> compared = {};  // The right side, if it is a comparison that may go on.
};

// An operator that waits for its last operand, or a bracket that waits to be closed.
struct Pending {
  enum class Role { prefix, infix, condition, alternative, assignment, group, call, index };

  Role role;
  Token token;                 // The operator, or the name that is assigned, called or indexed.
  const Form* form = nullptr;  // A prefix `+` has none.
  // For brackets.
  std::vector<Argument> items = {};
  Token keyword = {};  // Of the item that is being read.
  bool is_method = false;
  const Captured* table = nullptr;

  Level level() const {
    if (form != nullptr) {
      return form->syntax.level;
    }
    return role == Role::prefix ? Level::prefix : Level::conditional;
  }
  bool nests() const {
    return role == Role::infix ? level() == Level::power
                               : role != Role::condition && role != Role::assignment;
  }
};
using Role = Pending::Role;

class Parser {
 public:
  Parser(std::string_view text, std::span<const Captured> captures, Type type, Language language)
      : text_(text),
        token_(read_token(text, 0)),
        scope_(captures, type == Type::float32),
        type_(type),
        language_(language) {}

  Expr run() {
    const Token first = token_;
    for (Next next = Next::operand; next != Next::nothing;) {
      next = next == Next::operand ? start_operand() : follow_operand();
    }
    const Expr value = take_operand().value;
    return located(first,
                   [&] { return type_ == Type::boolean ? as_mask(value) : convert(value, type_); });
  }

 private:
  // What the text must go on with.
  enum class Next { operand, operation, nothing };

  Token peek() const { return read_token(text_, token_.end()); }

  Token advance() {
    const Token taken = token_;
    token_ = peek();
    return taken;
  }

  bool at(std::string_view text) const { return token_.text == text; }

  bool accept(std::string_view text) {
    const bool found = at(text);
    if (found) {
      advance();
    }
    return found;
  }

  void expect(std::string_view text) {
    if (!accept(text)) {
      unexpected(in_quotes(text));
    }
  }

  Token name() {
    if (token_.kind != Kind::name) {
      unexpected("a name");
    }
    return advance();
  }

  [[noreturn]] void unexpected(std::string_view wanted) const {
    fail_at(token_, "expected ", wanted, ", found ",
            token_.kind == Kind::end ? "the end" : in_quotes(token_.text),
            at("=") ? " (equality is '==')" : "");
  }

  const Form* operator_of(int arity) const {
    const auto found = std::ranges::find_if(forms(), [&](const Form& form) {
      return form.arity == arity && !form.syntax.symbol.empty() && at(form.syntax.symbol);
    });
    return found != forms().end() ? &*found : nullptr;
  }

  bool waits(Role role) const { return !pending_.empty() && pending_.back().role == role; }

  Next push(Pending pending) {
    if (pending.nests() && ++nesting_ > kMaxNesting) {
      fail(ErrorCode::limit_exceeded, place_of(token_), ": the expression is nested more than ",
           kMaxNesting, " levels deep");
    }
    pending_.push_back(std::move(pending));
    return Next::operand;
  }

  Pending take_pending() {
    Pending pending = std::move(pending_.back());
    pending_.pop_back();
    nesting_ -= pending.nests() ? 1 : 0;
    return pending;
  }

  Next give(const Expr& value) {
    operands_.push_back({value});
    return Next::operation;
  }

  Operand take_operand() {
    Operand operand = std::move(operands_.back());
    operands_.pop_back();
    return operand;
  }

  Expr apply_at(const Token& token, Fn fn, const std::array<Expr, 3>& operands) const {
    return located(token, [&] { return record(fn, language_, operands); });
  }

  // A prefix operator, an opening bracket or a whole value.
  Next start_operand() {
    if (at("+")) {
      return push({Role::prefix, advance()});
    }
    if (const Form* form = operator_of(1)) {
      if (form->syntax.level == Level::inversion && tightest_pending() > Level::inversion) {
        unexpected("a value");
      }
      return push({Role::prefix, advance(), form});
    }
    if (token_.kind == Kind::integer) {
      return give(advance().integer);
    }
    if (token_.kind == Kind::real) {
      return give(advance().real);
    }
    if (at("(")) {
      push({Role::group, advance()});
      return start_item();
    }
    if (token_.kind != Kind::name || is_keyword(token_.text)) {
      unexpected("a value");
    }
    return start_named();
  }

  Next start_named() {
    Token word = advance();
    if ((word.text == "torch" || word.text == "math") && scope_.table(word, true) == nullptr &&
        accept(".")) {
      word = name();
    }
    if (at("(")) {
      return word.text == "float" && peek().kind == Kind::string
                 ? give(float_from_string())
                 : start_call({.role = Role::call, .token = word});
    }
    const Captured* table = scope_.table(word, at("["));
    if (table == nullptr) {
      return give(scope_.value(word));
    }
    push({.role = Role::index, .token = word, .table = table});
    return accept("[") ? start_item() : finish_read();
  }

  Next start_call(Pending call) {
    expect("(");
    push(std::move(call));
    return at(")") ? finish_call() : start_item();
  }

  // Within brackets, a value may follow `keyword=` or `name :=`.
  Next start_item() {
    if (waits(Role::call) && token_.kind == Kind::name && peek().text == "=") {
      pending_.back().keyword = advance();
      advance();
    }
    if (token_.kind == Kind::name && peek().text == ":=") {
      push({Role::assignment, advance()});
      advance();
    }
    return Next::operand;
  }

  // float('-inf')
  Expr float_from_string() {
    expect("(");
    const Token string = advance();
    std::string digits(string.text.substr(1, string.text.size() - 2));
    if (digits.starts_with('+') && !digits.starts_with("+-")) {
      digits.erase(0, 1);
    }
    double value = 0;
    const char* end = digits.data() + digits.size();
    const auto [stop, error] = std::from_chars(digits.c_str(), end, value);
    if (stop != end || error != std::errc()) {
      fail_at(string, in_quotes(digits), " is not a float");
    }
    expect(")");
    return value;
  }

  // A method, an operator, or the end of an expression.
  Next follow_operand() {
    if (accept(".")) {
      // x.f(y) is f(x, y), as for PyTorch's tensors.
      Pending call{.role = Role::call, .token = name(), .is_method = true};
      call.items.push_back({{}, take_operand().value});
      return start_call(std::move(call));
    }
    if (at("[")) {
      fail_at(token_, "only a captured tensor can be indexed");
    }
    if (const Form* form = operator_of(2)) {
      // Only powers group from the right, and nothing binds tighter.
      reduce(form->syntax.level == Level::power ? Level::atom : form->syntax.level);
      return push({Role::infix, advance(), form});
    }
    reduce(Level::disjunction);
    if (waits(Role::condition)) {
      expect("else");
      return push({Role::alternative, take_pending().token});
    }
    return at("if") ? push({Role::condition, advance()}) : finish_expression();
  }

  Level tightest_pending() const {
    return pending_.empty() ? Level::conditional : pending_.back().level();
  }

  // Applies the waiting operators that bind at least this tightly.
  void reduce(Level level) {
    while (tightest_pending() >= level) {
      const Pending pending = take_pending();
      const Operand y = take_operand();
      if (pending.role == Role::prefix) {
        give(pending.form != nullptr ? apply_at(pending.token, pending.form->fn, {y.value})
                                     : y.value);
      } else if (pending.level() == Level::comparison) {
        operands_.back() = compare(pending, operands_.back(), y);
      } else {
        operands_.back() = combine(pending, operands_.back(), y.value);
      }
    }
  }

  // a < b < c is (a < b) & (b < c).
  Operand compare(const Pending& op, const Operand& x, const Operand& y) const {
    // `q >= kv & q < 8` and `q >= kv & flag` are valid, but never what was meant.
    const bool chained_through_bitwise = x.compared && x.bitwise.kind != Kind::end;
    if (chained_through_bitwise || x.mixed || y.mixed) {
      fail_at((y.mixed ? y : x).bitwise, kPrecedenceHint);
    }
    const Expr link = apply_at(op.token, op.form->fn, {x.compared.value_or(x.value), y.value});
    return {x.compared ? apply_at(op.token, Fn::bit_and, {x.value, link}) : link, y.bitwise, false,
            y.value};
  }

  Operand combine(const Pending& op, const Operand& x, const Expr& y) const {
    const Type left = term_of(x.value).type;
    const Type right = term_of(y).type;
    Operand result;
    if (op.level() < Level::comparison) {
      // Python's `2 and 3` is 3, and a mask wants a boolean, so numbers are refused.
      if (const Type type = std::max(left, right); type != Type::boolean) {
        fail_at(op.token, in_quotes(op.token.text), " takes booleans, not ", type,
                ": compare it with 0");
      }
    } else if (op.level() <= Level::bit_and) {
      if (is_floating(left) || is_floating(right)) {
        fail_at(op.token, in_quotes(op.token.text), " takes booleans or integers, not a float; ",
                kPrecedenceHint);
      }
      result.bitwise = op.token;
      result.mixed = x.mixed || left != right;
    }
    result.value = apply_at(op.token, op.form->fn, {x.value, y});
    return result;
  }

  Next finish_expression() {
    while (waits(Role::alternative)) {
      const Token keyword = take_pending().token;
      const Expr otherwise = take_operand().value;
      const Expr condition = apply_at(keyword, Fn::to_bool, {take_operand().value});
      give(apply_at(keyword, Fn::where, {condition, take_operand().value, otherwise}));
    }
    if (waits(Role::assignment)) {
      scope_.bind(take_pending().token, operands_.back().value);
    }
    if (pending_.empty()) {
      if (token_.kind != Kind::end) {
        unexpected("an operator or the end");
      }
      return Next::nothing;
    }
    Pending& bracket = pending_.back();
    bracket.items.push_back({std::exchange(bracket.keyword, {}), take_operand().value});
    const bool comma = accept(",");
    if (comma && !at(bracket.role == Role::index ? "]" : ")")) {
      return start_item();
    }
    if (bracket.role == Role::index) {
      // t[i, j] or t[i][j]
      expect("]");
      return accept("[") ? start_item() : finish_read();
    }
    return bracket.role == Role::call ? finish_call()
                                      : finish_group(comma || bracket.items.size() > 1);
  }

  // (x), (t := x), or (t := x, u := y, z)[-1], which is how Python names shared parts.
  Next finish_group(bool is_tuple) {
    expect(")");
    if (is_tuple && !(accept("[") && accept("-") && accept("1") && accept("]"))) {
      unexpected("[-1] after a tuple");
    }
    return give(take_pending().items.back().value);
  }

  Next finish_call() {
    expect(")");
    const Pending call = take_pending();
    return give(located(call.token, [&] {
      return call_function(call.token.text, call.items, call.is_method, language_);
    }));
  }

  Next finish_read() {
    const Pending read = take_pending();
    std::vector<Expr> indices(read.items.size());
    std::ranges::transform(read.items, indices.begin(), &Argument::value);
    return give(located(read.token, [&] { return read.table->read(indices); }));
  }

  std::string_view text_;
  Token token_;
  Scope scope_;
  Type type_;
  Language language_;
  std::vector<Operand> operands_;
  std::vector<Pending> pending_;
  int nesting_ = 0;
};

}  // namespace

Expr parse(std::string_view text, std::span<const Captured> captures, Type type,
           Language language) {
  if (text.size() > kMaxTextBytes) {
    fail(ErrorCode::limit_exceeded, "the expression has ", text.size(), " bytes; the limit is ",
         kMaxTextBytes);
  }
  return Parser(text, captures, type, language).run();
}

}  // namespace flexattn::expr
