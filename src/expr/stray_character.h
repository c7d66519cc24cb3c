#pragma once

#include <string>
#include <string_view>

namespace flexattn::expr {

// Names the character that starts `text`, which is no printable ASCII, and says what to write.
std::string describe_stray_character(std::string_view text);

}  // namespace flexattn::expr
