// Recursive descent over Python's expression grammar, loosest binding first.

#include "expr/parse.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <vector>

#include "expr/lexer.h"
#include "expr/names.h"
#include "expr/scalar_ops.h"
#include "expr/scope.h"
#include "expr/term.h"

namespace flexattn::expr {
namespace {

using detail::Fn;
using Kind = Token::Kind;

struct Operator {
  std::string_view symbol;
  Fn fn;
  int precedence = 0;
};

constexpr int kTightestBitwise = 3;
constexpr auto kBinary = std::to_array<Operator>({{"|", Fn::bit_or, 1},
                                                  {"^", Fn::bit_xor, 2},
                                                  {"&", Fn::bit_and, kTightestBitwise},
                                                  {"<<", Fn::shift_left, 4},
                                                  {">>", Fn::shift_right, 4},
                                                  {"+", Fn::add, 5},
                                                  {"-", Fn::sub, 5},
                                                  {"*", Fn::mul, 6},
                                                  {"/", Fn::true_div, 6},
                                                  {"//", Fn::floor_div, 6},
                                                  {"%", Fn::mod, 6}});
constexpr auto kComparisons = std::to_array<Operator>({{"<", Fn::less},
                                                       {"<=", Fn::less_equal},
                                                       {">", Fn::greater},
                                                       {">=", Fn::greater_equal},
                                                       {"==", Fn::equal},
                                                       {"!=", Fn::not_equal}});

constexpr std::string_view kPrecedenceHint =
    "'&', '|' and '^' bind tighter than comparisons: put each comparison in parentheses, as in "
    "(q >= kv) & (q - kv < 8)";

// Runs a step whose errors have no column yet, and gives them that of `token`.
template <class Step>
Expr located(const Token& token, const Step& step) {
  try {
    return step();
  } catch (const Error& error) {
    fail(error.code(), "column ", token.column, ": ", error.what());
  }
}

Expr apply_at(const Token& token, Fn fn, const Expr& x, const Expr& y = {}, const Expr& z = {}) {
  return located(token, [&] { return detail::call(fn, x, y, z); });
}

// Python computes on literals in float64 before any tensor sees them, so that 0.6 * 100 is 60.
Expr arithmetic_at(const Token& token, Fn fn, const Expr& x, const Expr& y) {
  constexpr auto kArithmetic = std::to_array<std::pair<Fn, Op>>({{Fn::neg, Op::neg},
                                                                 {Fn::add, Op::add},
                                                                 {Fn::sub, Op::sub},
                                                                 {Fn::mul, Op::mul},
                                                                 {Fn::true_div, Op::div},
                                                                 {Fn::floor_div, Op::floor_div},
                                                                 {Fn::mod, Op::mod},
                                                                 {Fn::pow, Op::pow}});
  Expr result =
      fn == Fn::neg || fn == Fn::bit_not ? apply_at(token, fn, x) : apply_at(token, fn, x, y);
  const auto* op = std::ranges::find(kArithmetic, fn, &std::pair<Fn, Op>::first);
  if (op == kArithmetic.end() || term_of(result).type != Type::float32 ||
      term_of(x).op != Op::constant || term_of(y).op != Op::constant) {
    return result;
  }
  const auto number = [](const Term& term) {
    return term.type == Type::float32 ? term.literal : static_cast<double>(term.constant.i);
  };
  return make_literal(apply_float(op->second, number(term_of(x)), number(term_of(y))));
}

// An operand of a comparison, with what it takes to notice `q >= kv & x`.
struct Side {
  Expr value;
  Token bitwise = {};  // Its outermost operator, if that is bitwise and not in parentheses.
  bool mixed = false;  // That operator joins a boolean and an integer.
};

class Parser {
 public:
  Parser(std::string_view text, std::span<const Captured> captures, Type type)
      : text_(text),
        token_(read_token(text, 0)),
        scope_(captures, type == Type::float32),
        type_(type) {}

  Expr run() {
    const Token first = token_;
    const Expr value = expression();
    if (token_.kind != Kind::end) {
      unexpected("an operator or the end");
    }
    return located(first,
                   [&] { return type_ == Type::boolean ? as_mask(value) : convert(value, type_); });
  }

 private:
  Token peek() const { return read_token(text_, token_.column - 1 + token_.text.size()); }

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

  [[noreturn]] void unexpected(std::string_view wanted) const {
    fail_at(token_, "expected ", wanted, ", found ",
            token_.kind == Kind::end ? "the end" : in_quotes(token_.text),
            at("=") ? " (equality is '==')" : "");
  }

  const Operator* operator_among(std::span<const Operator> operators) const {
    const auto found = std::ranges::find(operators, token_.text, &Operator::symbol);
    return found != operators.end() ? &*found : nullptr;
  }

  // Every cycle of the recursion passes through here.
  Expr nested(Expr (Parser::*rule)()) {
    if (++nesting_ > kMaxNesting) {
      fail(ErrorCode::limit_exceeded, "column ", token_.column,
           ": the expression is nested more than ", kMaxNesting, " levels deep");
    }
    Expr value = (this->*rule)();
    --nesting_;
    return value;
  }

  Expr expression() {
    Expr value = disjunction();
    if (!at("if")) {
      return value;
    }
    const Token keyword = advance();
    const Expr condition = apply_at(keyword, Fn::to_bool, disjunction());
    expect("else");
    return apply_at(keyword, Fn::where, condition, value, nested(&Parser::expression));
  }

  Expr disjunction() { return logical_chain("or", Fn::bit_or, &Parser::conjunction); }
  Expr conjunction() { return logical_chain("and", Fn::bit_and, &Parser::inversion); }

  // Python's `2 and 3` is 3, and a mask wants a boolean, so numbers are refused.
  Expr logical_chain(std::string_view word, Fn fn, Expr (Parser::*rule)()) {
    Expr value = (this->*rule)();
    while (at(word)) {
      const Token keyword = advance();
      const Expr next = (this->*rule)();
      const Type type = std::max(term_of(value).type, term_of(next).type);
      if (type != Type::boolean) {
        fail_at(keyword, "'", word, "' takes booleans, not ", type, ": compare it with 0");
      }
      value = apply_at(keyword, fn, value, next);
    }
    return value;
  }

  Expr inversion() {
    if (!at("not")) {
      return comparison();
    }
    const Token keyword = advance();
    return apply_at(keyword, Fn::logical_not, nested(&Parser::inversion));
  }

  // a < b < c is (a < b) & (b < c).
  Expr comparison() {
    Side left = binary(0);
    Expr chain = left.value;
    for (bool first = true; const Operator* op = operator_among(kComparisons); first = false) {
      const Token symbol = advance();
      const Side right = binary(0);
      // `q >= kv & q < 8` and `q >= kv & flag` are valid, but never what was meant.
      const bool chained_through_bitwise = !first && left.bitwise.kind != Kind::end;
      if (chained_through_bitwise || left.mixed || right.mixed) {
        fail_at((right.mixed ? right : left).bitwise, kPrecedenceHint);
      }
      const Expr link = apply_at(symbol, op->fn, left.value, right.value);
      chain = first ? link : apply_at(symbol, Fn::bit_and, chain, link);
      left = right;
    }
    return chain;
  }

  // The operators that bind tighter than `looser`.
  Side binary(int looser) {
    Side left{factor()};
    for (;;) {
      const Operator* op = operator_among(kBinary);
      if (op == nullptr || op->precedence <= looser) {
        return left;
      }
      const Token symbol = advance();
      const Expr right = binary(op->precedence).value;
      if (op->precedence <= kTightestBitwise) {
        const Type x = term_of(left.value).type;
        const Type y = term_of(right).type;
        if (x == Type::float32 || y == Type::float32) {
          fail_at(symbol, in_quotes(symbol.text), " takes booleans or integers, not a float; ",
                  kPrecedenceHint);
        }
        left.bitwise = symbol;
        left.mixed = left.mixed || x != y;
      }
      left.value = arithmetic_at(symbol, op->fn, left.value, right);
    }
  }

  Expr factor() {
    if (accept("+")) {
      return nested(&Parser::factor);
    }
    if (at("-") || at("~")) {
      const Token symbol = advance();
      const Expr operand = nested(&Parser::factor);
      return arithmetic_at(symbol, symbol.text == "-" ? Fn::neg : Fn::bit_not, operand, operand);
    }
    Expr base = primary();
    if (!at("**")) {
      return base;
    }
    const Token symbol = advance();
    return arithmetic_at(symbol, Fn::pow, base, nested(&Parser::factor));
  }

  // x.f(y) is f(x, y), as for PyTorch's tensors.
  Expr primary() {
    Expr value = atom();
    while (accept(".")) {
      value = call(name(), {{.keyword = {}, .value = value}});
    }
    if (at("[")) {
      fail_at(token_, "only a captured tensor can be indexed");
    }
    return value;
  }

  Expr atom() {
    if (token_.kind == Kind::integer) {
      return advance().integer;
    }
    if (token_.kind == Kind::real) {
      return make_literal(advance().real);
    }
    if (accept("(")) {
      return parenthesized();
    }
    if (token_.kind != Kind::name || is_keyword(token_.text)) {
      unexpected("a value");
    }
    Token word = advance();
    if ((word.text == "torch" || word.text == "math") && scope_.table(word, true) == nullptr &&
        accept(".")) {
      word = name();
    }
    if (at("(")) {
      return word.text == "float" && peek().kind == Kind::string ? float_from_string()
                                                                 : call(word, {});
    }
    const Captured* table = scope_.table(word, at("["));
    return table != nullptr ? read(word, *table) : scope_.value(word);
  }

  Token name() {
    if (token_.kind != Kind::name) {
      unexpected("a name");
    }
    return advance();
  }

  // (x), (t := x), or (t := x, u := y, z)[-1], which is how Python names shared parts.
  Expr parenthesized() {
    Expr value = assignment();
    const bool is_tuple = at(",");
    while (accept(",") && !at(")")) {
      value = assignment();
    }
    expect(")");
    if (is_tuple && !(accept("[") && accept("-") && accept("1") && accept("]"))) {
      unexpected("[-1] after a tuple");
    }
    return value;
  }

  Expr assignment() {
    if (token_.kind != Kind::name || peek().text != ":=") {
      return nested(&Parser::expression);
    }
    const Token target = advance();
    advance();
    Expr value = nested(&Parser::expression);
    scope_.bind(target, value);
    return value;
  }

  Expr call(const Token& function, std::vector<Argument> arguments) {
    expect("(");
    while (!at(")")) {
      Token keyword;
      if (token_.kind == Kind::name && peek().text == "=") {
        keyword = advance();
        advance();
      }
      arguments.push_back({keyword, assignment()});
      if (!accept(",")) {
        break;
      }
    }
    expect(")");
    return located(function, [&] { return call_function(function.text, arguments); });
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

  // t[i, j] or t[i][j]
  Expr read(const Token& word, const Captured& table) {
    std::vector<Expr> indices;
    while (accept("[")) {
      indices.push_back(assignment());
      while (accept(",") && !at("]")) {
        indices.push_back(assignment());
      }
      expect("]");
    }
    return located(word, [&] { return table.read(indices); });
  }

  std::string_view text_;
  Token token_;
  Scope scope_;
  Type type_;
  int nesting_ = 0;
};

}  // namespace

Expr parse(std::string_view text, std::span<const Captured> captures, Type type) {
  if (text.size() > kMaxTextBytes) {
    fail(ErrorCode::limit_exceeded, "the expression has ", text.size(), " bytes; the limit is ",
         kMaxTextBytes);
  }
  return Parser(text, captures, type).run();
}

}  // namespace flexattn::expr
