#pragma once

// Makes text from files and users safe to show.

#include <array>
#include <span>
#include <string>
#include <string_view>

namespace flexattn::io {

struct Character {
  char32_t code = 0;
  std::string_view bytes = {};  // Empty if they are not UTF-8.
};

// `text` is not empty.
Character first_character(std::string_view text);

// One line of valid UTF-8. Each byte of a control character, of a character that breaks or reorders
// a line, or of invalid UTF-8 becomes \xNN. Applying it twice changes nothing more.
std::string printable(std::string_view text);

// The same for one character, which it removes from a `text` that is not empty. It allocates
// nothing: the result views `text` or `escape`.
std::string_view take_printable(std::string_view& text, std::array<char, 4>& escape);

// Printable, in single quotes, and cut short if it is long.
std::string quote(std::string_view name);

// The first few names, quoted, and how many more there are.
std::string quote_some(std::span<const std::string> names);

}  // namespace flexattn::io
