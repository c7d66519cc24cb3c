#include "capi/boundary.h"

#include <algorithm>
#include <cstring>
#include <exception>
#include <limits>

#include "io/printable.h"

namespace flexattn::capi {
namespace {

constexpr std::size_t kTagBytes = sizeof(std::uint64_t);
// Far more than any struct will have, and less than most values that were never set.
constexpr std::uint64_t kMaxStructBytes = 16384;
constexpr std::int64_t kMaxCount = std::numeric_limits<std::int32_t>::max();

static_assert(sizeof(void*) == 8, "the C structs are free of padding only with 64-bit pointers");
static_assert(static_cast<int>(ErrorCode::invalid_argument) == FLEXATTN_INVALID_ARGUMENT &&
              static_cast<int>(ErrorCode::device_failure) == FLEXATTN_DEVICE_FAILURE);

flexattn_status report(flexattn_error* error, flexattn_status status, std::string_view message) {
  if (error == nullptr || reinterpret_cast<std::uintptr_t>(error) % alignof(flexattn_error) != 0) {
    return status;
  }
  // The message may quote any bytes of the caller's, and a binding decodes it as UTF-8.
  std::size_t length = 0;
  std::array<char, 4> escape{};
  while (!message.empty()) {
    const bool ends_line = message.front() == '\n';
    const std::string_view shown = io::take_printable(message, escape);
    const std::string_view character = ends_line ? "\n" : shown;
    if (length + character.size() >= sizeof(error->message)) {
      break;
    }
    length += character.copy(error->message + length, character.size());
  }
  error->status = status;
  error->message[length] = '\0';
  return status;
}

}  // namespace

flexattn_status report_exception(flexattn_error* error) noexcept {
  try {
    throw;
  } catch (const Error& caught) {
    return report(error, static_cast<flexattn_status>(caught.code()), caught.what());
  } catch (const std::bad_alloc&) {
    return report(error, FLEXATTN_OUT_OF_MEMORY, "out of memory");
  } catch (const std::length_error&) {
    return report(error, FLEXATTN_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception& caught) {
    return report(error, FLEXATTN_INTERNAL_ERROR, caught.what());
  } catch (...) {
    return report(error, FLEXATTN_INTERNAL_ERROR, "an unknown exception was thrown");
  }
}

void check_pointer(const void* pointer, std::size_t alignment, const char* name) {
  require(pointer != nullptr, name, " is NULL");
  require(reinterpret_cast<std::uintptr_t>(pointer) % alignment == 0, name, " must be aligned to ",
          alignment, " bytes");
}

void check_count(std::int64_t count, const char* name) {
  require(count >= 0, "the count of ", name, " is negative: ", count);
  if (count > kMaxCount) {
    fail(ErrorCode::limit_exceeded, "the count of ", name, " is ", count, ", past the limit of ",
         kMaxCount);
  }
}

std::span<std::byte> buffer(void* data, std::uint64_t bytes, const char* name) {
  require(data != nullptr || bytes == 0, name, " is NULL, but ", name, "_bytes is ", bytes);
  require(data == nullptr || bytes > 0, name, " is set, but ", name, "_bytes is 0");
  if (bytes > std::uint64_t{1} << 56) {
    fail(ErrorCode::limit_exceeded, name, "_bytes is ", bytes, ", past the limit of 2^56");
  }
  return {static_cast<std::byte*>(data), bytes};
}

bool boolean(std::uint64_t value, const char* name) {
  require(value <= 1, name, " must be 0 or 1, but is ", value);
  return value == 1;
}

void check_flags(std::uint64_t flags, std::uint64_t known, const char* name) {
  require((flags & ~known) == 0, name, " has bits that mean nothing there: ", flags & ~known);
}

char* new_string(std::string_view text) {
  char* const copy = new char[text.size() + 1]();
  text.copy(copy, text.size());
  return copy;
}

std::size_t tagged_size(const void* tagged, const char* name) {
  const std::uint64_t size = deref(static_cast<const std::uint64_t*>(tagged), name);
  // A size with room for no field is that of a pointer to the struct.
  require(size > kTagBytes && size <= kMaxStructBytes && size % kTagBytes == 0, name,
          ".struct_size is ", size, ": set it to the struct's sizeof");
  return size;
}

void read_tagged(const void* from, void* to, std::size_t known, const char* name) {
  const std::size_t size = tagged_size(from, name);
  for (std::size_t offset = known; offset < size; ++offset) {
    if (static_cast<const char*>(from)[offset] != 0) {
      fail(ErrorCode::unsupported, name, " sets a field at byte ", offset,
           ", but this release of the library knows only the first ", known);
    }
  }
  std::memcpy(to, from, std::min(size, known));
}

void write_tagged(const void* from, std::size_t known, void* to, const char* name) {
  const std::size_t size = tagged_size(to, name);
  char* const fields = static_cast<char*>(to) + kTagBytes;
  std::memset(fields, 0, size - kTagBytes);
  std::memcpy(fields, static_cast<const char*>(from) + kTagBytes,
              std::min(size, known) - kTagBytes);
}

}  // namespace flexattn::capi

const char* flexattn_status_name(flexattn_status status) {
  constexpr const char* kNames[] = {"ok",
                                    "invalid_argument",
                                    "bad_expression",
                                    "mod_fault",
                                    "limit_exceeded",
                                    "out_of_memory",
                                    "unsupported",
                                    "bad_file",
                                    "cache_full",
                                    "device_failure"};
  if (status < std::size(kNames)) {
    return kNames[status];
  }
  return status == FLEXATTN_INTERNAL_ERROR ? "internal_error" : "unknown";
}

void flexattn_string_free(char* text) { delete[] text; }
