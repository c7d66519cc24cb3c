#pragma once

// What every function of the C API does at its edge: it checks raw arguments, and turns exceptions
// into statuses. Nothing here allocates unless it fails or says so.

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "core/check.h"
#include "flexattn/c_api.h"

namespace flexattn::capi {

// Describes the exception that is being handled. It needs no free memory.
flexattn_status report_exception(flexattn_error* error) noexcept;

template <class Body>
flexattn_status call(flexattn_error* error, const Body& body) noexcept {
  try {
    body();
    return FLEXATTN_OK;
  } catch (...) {
    return report_exception(error);
  }
}

void check_pointer(const void* pointer, std::size_t alignment, const char* name);
void check_count(std::int64_t count, const char* name);

template <class T>
T& deref(T* pointer, const char* name) {
  check_pointer(static_cast<const void*>(pointer), alignof(T), name);
  return *pointer;
}

template <class T>
std::span<const T> array(const T* items, std::int64_t count, const char* name) {
  check_count(count, name);
  if (count == 0) {
    return {};
  }
  return {&deref(items, name), static_cast<std::size_t>(count)};
}

std::span<std::byte> buffer(void* data, std::uint64_t bytes, const char* name);
inline std::string_view string(const char* text, const char* name) { return &deref(text, name); }
bool boolean(std::uint64_t value, const char* name);
// Refuses bits outside `known`.
void check_flags(std::uint64_t flags, std::uint64_t known, const char* name);

// Allocates a copy for flexattn_string_free.
char* new_string(std::string_view text);

// The struct_size at `tagged`, checked.
std::size_t tagged_size(const void* tagged, const char* name);
void read_tagged(const void* from, void* to, std::size_t known, const char* name);
void write_tagged(const void* from, std::size_t known, void* to, const char* name);

// Copies a struct that starts with `struct_size`. The fields that the caller's lacks are zero, and
// those that only the caller's has must be.
template <class T>
T read(const T* tagged, const char* name) {
  T copy{};
  read_tagged(tagged, &copy, sizeof(T), name);
  return copy;
}

template <class T>
T read_optional(const T* tagged, const char* name) {
  return tagged != nullptr ? read(tagged, name) : T{};
}

// Allocates. The elements lie as far apart as the caller's struct is large.
template <class T>
std::vector<T> read_array(const T* items, std::int64_t count, const char* name) {
  check_count(count, name);
  std::vector<T> copies;
  const std::size_t stride = count > 0 ? tagged_size(items, name) : 0;
  for (std::int64_t i = 0; i < count; ++i) {
    const void* item = reinterpret_cast<const std::byte*>(items) + i * stride;
    const std::size_t size = tagged_size(item, name);
    require(size == stride, name, "[", i, "] has struct_size ", size, ", but the first has ",
            stride);
    copies.push_back(read(static_cast<const T*>(item), name));
  }
  return copies;
}

// Fills the fields that the caller's struct has, with zeros in those that are unknown here.
template <class T>
void write(T* tagged, const char* name, const T& value) {
  write_tagged(&value, sizeof(T), tagged, name);
}

}  // namespace flexattn::capi
