#include "expr/stray_character.h"

#include <algorithm>
#include <array>
#include <iomanip>
#include <sstream>

#include "io/printable.h"

namespace flexattn::expr {
namespace {

struct Known {
  char32_t code;
  std::string_view name;
  std::string_view advice;
};

// What word processors, web pages and papers put into a formula.
constexpr auto kKnown = std::to_array<Known>({
    {0x0000, "null", "the text may be UTF-16, and must be UTF-8"},
    {0x00a0, "no-break space", "write a plain space"},
    {0x00ac, "not sign", "write ~"},
    {0x00ad, "soft hyphen", "delete it"},
    {0x00b2, "superscript two", "write ** 2"},
    {0x00b7, "middle dot", "write *"},
    {0x00d7, "multiplication sign", "write *"},
    {0x00f7, "division sign", "write /"},
    {0x2002, "en space", "write a plain space"},
    {0x2003, "em space", "write a plain space"},
    {0x2009, "thin space", "write a plain space"},
    {0x200b, "zero width space", "delete it"},
    {0x200e, "left-to-right mark", "delete it"},
    {0x2010, "hyphen", "write -"},
    {0x2011, "non-breaking hyphen", "write -"},
    {0x2013, "en dash", "write -"},
    {0x2014, "em dash", "write -"},
    {0x2018, "left single quotation mark", "write '"},
    {0x2019, "right single quotation mark", "write '"},
    {0x201c, "left double quotation mark", "write \""},
    {0x201d, "right double quotation mark", "write \""},
    {0x202f, "narrow no-break space", "write a plain space"},
    {0x2060, "word joiner", "delete it"},
    {0x2212, "minus sign", "write -"},
    {0x2217, "asterisk operator", "write *"},
    {0x221e, "infinity", "write inf"},
    {0x2227, "logical and", "write &"},
    {0x2228, "logical or", "write |"},
    {0x2260, "not equal to", "write !="},
    {0x2264, "less-than or equal to", "write <="},
    {0x2265, "greater-than or equal to", "write >="},
    {0x22c5, "dot operator", "write *"},
    {0x3000, "ideographic space", "write a plain space"},
    {0xfeff, "byte order mark", "delete it"},
    {0xff08, "fullwidth left parenthesis", "write ("},
    {0xff09, "fullwidth right parenthesis", "write )"},
    {0xff0c, "fullwidth comma", "write ,"},
});

}  // namespace

std::string describe_stray_character(std::string_view text) {
  const io::Character character = io::first_character(text);
  std::ostringstream out;
  if (character.bytes.empty()) {
    const bool utf16 = text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff");
    out << "byte " << io::printable(text.substr(0, 1)) << ": the text "
        << (utf16 ? "is UTF-16, and must be UTF-8" : "is not UTF-8");
    return out.str();
  }
  out << "character U+" << std::hex << std::uppercase << std::setfill('0') << std::setw(4)
      << static_cast<unsigned>(character.code);
  const auto* const known = std::ranges::find(kKnown, character.code, &Known::code);
  if (known != kKnown.end()) {
    out << " (" << known->name << "): " << known->advice;
  } else {
    out << " (" << io::quote(character.bytes) << "): outside comments, a mod is printable ASCII";
  }
  return out.str();
}

}  // namespace flexattn::expr
