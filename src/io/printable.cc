#include "io/printable.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "core/check.h"

namespace flexattn::io {
namespace {

bool is_harmless(char32_t c) {
  const auto within = [c](char32_t first, char32_t last) { return first <= c && c <= last; };
  const bool control = c < 0x20 || within(0x7f, 0x9f);
  const bool breaks_or_reorders = within(0x2028, 0x202e) || within(0x2066, 0x2069);
  const bool invalid = within(0xd800, 0xdfff) || within(0xfffe, 0xffff) || c > 0x10ffff;
  return !control && !breaks_or_reorders && !invalid;
}

// The length of the harmless character that starts `text`, or 0.
std::size_t harmless_length(std::string_view text) {
  const auto lead = static_cast<std::uint8_t>(text[0]);
  const auto length = static_cast<std::size_t>(std::countl_one(lead));
  if (length == 0) {
    return is_harmless(lead) ? 1 : 0;
  }
  if (length == 1 || length > 4 || length > text.size()) {
    return 0;
  }
  char32_t c = lead & (0x7fU >> length);
  for (const char next : text.substr(1, length - 1)) {
    if ((next & 0xc0) != 0x80) {
      return 0;
    }
    c = c << 6 | (next & 0x3f);
  }
  constexpr std::array<char32_t, 3> kSmallestOfLength = {0x80, 0x800, 0x10000};
  return c >= kSmallestOfLength[length - 2] && is_harmless(c) ? length : 0;
}

}  // namespace

std::string_view take_printable(std::string_view& text, std::array<char, 4>& escape) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  const std::string_view character = text.substr(0, harmless_length(text));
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
