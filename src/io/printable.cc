#include "io/printable.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "core/check.h"

namespace flexattn::io {
namespace {

bool within(char32_t c, char32_t first, char32_t last) { return first <= c && c <= last; }

bool is_harmless(char32_t c) {
  const bool control = c < 0x20 || within(c, 0x7f, 0x9f);
  const bool breaks_or_reorders = within(c, 0x2028, 0x202e) || within(c, 0x2066, 0x2069);
  return !control && !breaks_or_reorders && !within(c, 0xfffe, 0xffff);
}

}  // namespace

Character first_character(std::string_view text) {
  const auto lead = static_cast<std::uint8_t>(text[0]);
  const auto length = static_cast<std::size_t>(std::countl_one(lead));
  if (length == 0) {
    return {lead, text.substr(0, 1)};
  }
  if (length == 1 || length > 4 || length > text.size()) {
    return {};
  }
  char32_t c = lead & (0x7fU >> length);
  for (const char next : text.substr(1, length - 1)) {
    if ((next & 0xc0) != 0x80) {
      return {};
    }
    c = c << 6 | (next & 0x3f);
  }
  constexpr std::array<char32_t, 3> kSmallestOfLength = {0x80, 0x800, 0x10000};
  const bool valid =
      within(c, kSmallestOfLength[length - 2], 0x10ffff) && !within(c, 0xd800, 0xdfff);
  return valid ? Character{c, text.substr(0, length)} : Character{};
}

std::string_view take_printable(std::string_view& text, std::array<char, 4>& escape) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  const Character first = first_character(text);
  const std::string_view character = is_harmless(first.code) ? first.bytes : std::string_view();
  const auto byte = static_cast<std::uint8_t>(text[0]);
  escape = {'\\', 'x', kDigits[byte >> 4], kDigits[byte & 15]};
  text.remove_prefix(character.empty() ? 1 : character.size());
  return character.empty() ? std::string_view(escape.data(), escape.size()) : character;
}

std::string printable(std::string_view text) {
  std::string result;
  std::array<char, 4> escape{};
  while (!text.empty()) {
    result += take_printable(text, escape);
  }
  return result;
}

std::string quote(std::string_view name) {
  constexpr std::size_t kLongest = 120;
  return concat("'", printable(name.substr(0, kLongest)), name.size() > kLongest ? "...'" : "'");
}

std::string quote_some(std::span<const std::string> names) {
  constexpr std::size_t kShown = 8;
  std::string text = names.empty() ? "none" : "";
  for (std::size_t i = 0; i < std::min(names.size(), kShown); ++i) {
    text += concat(i == 0 ? "" : ", ", quote(names[i]));
  }
  return names.size() > kShown ? concat(text, " and ", names.size() - kShown, " more") : text;
}

}  // namespace flexattn::io
