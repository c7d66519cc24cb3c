#include "expr/lexer.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "expr/names.h"
#include "expr/stray_character.h"

namespace flexattn::expr {
namespace {

using Kind = Token::Kind;

constexpr auto kPairs =
    std::to_array<std::string_view>({"**", "//", "<<", ">>", "<=", ">=", "==", "!=", ":="});
constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
constexpr std::string_view kSingles = "+-*/%&|^~<>()[],.=";

bool is_printable(char c) { return c >= ' ' && c <= '~'; }

int base_of(std::string_view number) {
  if (number.size() < 2 || number[0] != '0') {
    return 10;
  }
  const char letter = static_cast<char>(number[1] | ' ');
  return letter == 'x' ? 16 : (letter == 'o' ? 8 : (letter == 'b' ? 2 : 10));
}

// Takes trailing letters too, so that "1.0f" is one bad number.
std::size_t number_length(std::string_view rest) {
  std::size_t length = 1;
  for (; length < rest.size(); ++length) {
    const char c = rest[length];
    const bool in_exponent =
        (c == '+' || c == '-') && (rest[length - 1] | ' ') == 'e' && base_of(rest) == 10;
    if (!is_name_char(c) && c != '.' && !in_exponent) {
      break;
    }
  }
  return length;
}

void read_number(Token& token) {
  const int base = base_of(token.text);
  std::string digits(token.text.substr(base == 10 ? 0 : 2));
  std::erase(digits, '_');
  const char* end = digits.data() + digits.size();
  const bool is_real = base == 10 && digits.find_first_of(".eE") != std::string::npos;
  token.kind = is_real ? Kind::real : Kind::integer;
  const auto [stop, error] = is_real ? std::from_chars(digits.data(), end, token.real)
                                     : std::from_chars(digits.data(), end, token.integer, base);
  if (stop != end || error == std::errc::invalid_argument || token.text.ends_with('_')) {
    fail_at(token, in_quotes(token.text), " is not a number");
  }
  if (error != std::errc()) {
    fail_at(token, in_quotes(token.text), " does not fit a 64-bit ", is_real ? "float" : "integer");
  }
  if (base == 10 && token.integer != 0 && digits[0] == '0') {
    fail_at(token, in_quotes(token.text), " has a leading zero; an octal number starts with 0o");
  }
}

std::size_t symbol_length(const Token& token, std::string_view rest) {
  const std::string_view pair = rest.substr(0, 2);
  if (std::ranges::find(kPairs, pair) != kPairs.end()) {
    return 2;
  }
  if (pair == "&&" || pair == "||" || rest[0] == '!') {
    fail_at(token, in_quotes(rest[0] == '!' ? "!" : pair),
            " is not Python: use 'and', 'or' and 'not', or '&', '|' and '~'");
  }
  if (rest[0] == '?') {
    fail_at(token, "'?' is not Python: use where(condition, a, b)");
  }
  if (!is_printable(rest[0])) {
    fail_at(token, "unexpected ", describe_stray_character(rest));
  }
  if (rest[0] == '\\') {
    fail_at(token, "a backslash continues a line only as its last character");
  }
  if (kSingles.find(rest[0]) == std::string_view::npos) {
    fail_at(token, "unexpected ", in_quotes(rest.substr(0, 1)));
  }
  return 1;
}

// Skips blanks, comments, and backslashes that join two lines.
std::size_t skip_blanks(std::string_view text, std::size_t offset) {
  while (true) {
    offset = std::min(text.find_first_not_of(" \t\f\r\n", offset), text.size());
    const std::string_view rest = text.substr(offset);
    if (rest.starts_with('#')) {
      offset = text.find_first_of("\r\n", offset);
    } else if (rest.starts_with("\\\n") || rest.starts_with("\\\r")) {
      offset += 2;
    } else {
      return offset;
    }
  }
}

std::size_t mark_length(std::string_view text) {
  return text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0;
}

}  // namespace

std::string place_of(const Token& token) {
  const std::string_view before = token.before.substr(mark_length(token.before));
  const std::size_t newline = before.rfind('\n');
  if (newline == std::string_view::npos) {
    return concat("column ", before.size() + 1);
  }
  return concat("line ", std::ranges::count(before, '\n') + 1, ", column ",
                before.size() - newline);
}

Token read_token(std::string_view text, std::size_t offset) {
  offset = skip_blanks(text, std::max(offset, mark_length(text)));
  const std::string_view rest = text.substr(offset);
  Token token{.before = text.substr(0, offset)};
  if (rest.empty()) {
    return token;
  }
  if (is_digit(rest[0]) || (rest[0] == '.' && rest.size() > 1 && is_digit(rest[1]))) {
    token.text = rest.substr(0, number_length(rest));
    read_number(token);
  } else if (is_name_char(rest[0])) {
    token.kind = Kind::name;
    token.text = {rest.begin(), std::ranges::find_if_not(rest, is_name_char)};
  } else if (rest[0] == '\'' || rest[0] == '"') {
    const std::size_t close = rest.find(rest[0], 1);
    if (close == std::string_view::npos) {
      fail_at(token, "this quote is never closed");
    }
    token.kind = Kind::string;
    token.text = rest.substr(0, close + 1);
  } else {
    token.kind = Kind::symbol;
    token.text = rest.substr(0, symbol_length(token, rest));
  }
  return token;
}

std::string in_quotes(std::string_view text) {
  constexpr std::size_t kMaxShown = 48;
  std::string shown(text.substr(0, kMaxShown));
  std::ranges::replace_if(shown, [](char c) { return !is_printable(c); }, '?');
  return concat("'", shown, text.size() > kMaxShown ? "...'" : "'");
}

}  // namespace flexattn::expr
