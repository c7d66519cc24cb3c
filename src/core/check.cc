#include "core/check.h"

#include <array>
#include <charconv>

namespace flexattn {
namespace {

// Made at load time, since copying an Error allocates nothing but making one does.
// NOLINTNEXTLINE(cert-err58-cpp)
const Error kOutOfMemory(ErrorCode::out_of_memory, "out of memory");

}  // namespace

std::string format_number(double value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

void fail_out_of_memory() { throw Error(kOutOfMemory); }

}  // namespace flexattn
