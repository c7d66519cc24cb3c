#pragma once

#include <new>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

#include "flexattn/error.h"

namespace flexattn {

// The shortest text that reads back as `value`.
std::string format_number(double value);

namespace detail {

template <class T>
void append_text(std::string& text, const T& value) {
  if constexpr (std::is_convertible_v<T, std::string_view> || std::is_same_v<T, char>) {
    text += value;
  } else if constexpr (std::is_integral_v<T>) {
    text += std::to_string(value);
  } else if constexpr (std::is_floating_point_v<T>) {
    text += format_number(value);
  } else {
    text += to_string(value);
  }
}

}  // namespace detail

// Joins strings, numbers and anything with a to_string.
template <class... Parts>
std::string concat(const Parts&... parts) {
  std::string text;
  (detail::append_text(text, parts), ...);
  return text;
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(ErrorCode code, const Parts&... parts) {
  throw Error(code, concat(parts...));
}

// Throws invalid_argument unless `ok`. The message is built only then, so a check that passes
// allocates nothing, as long as evaluating its parts does not.
template <class... Parts>
void require(bool ok, const Parts&... parts) {
  if (!ok) [[unlikely]] {
    fail(ErrorCode::invalid_argument, parts...);
  }
}

// Needs no free memory.
[[noreturn]] void fail_out_of_memory();

// Wraps the body of a public function that allocates, so that only Error leaves it.
template <class Body>
decltype(auto) guarded(Body&& body) {
  try {
    return body();
  } catch (const std::bad_alloc&) {
    fail_out_of_memory();
  } catch (const std::length_error&) {
    fail_out_of_memory();
  }
}

}  // namespace flexattn
