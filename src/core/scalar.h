#pragma once

// Reading, writing and converting single elements of any dtype.

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

#include "core/blocks.h"
#include "flexattn/dtype.h"

namespace flexattn {

constexpr bool is_float(DType dtype) {
  return dtype == DType::f32 || dtype == DType::bf16 || dtype == DType::f16 ||
         dtype == DType::f64 || dtype == DType::fp8_e4m3;
}
constexpr bool is_integer(DType dtype) {
  return !is_float(dtype) && !has_blocks(dtype) && dtype != DType::boolean;
}
// The dtypes that attention and frozen weights compute on.
constexpr bool is_compute_dtype(DType dtype) {
  return dtype == DType::f32 || dtype == DType::bf16 || dtype == DType::f16;
}
// Those that keys and values may have.
constexpr bool is_stored_dtype(DType dtype) {
  return is_compute_dtype(dtype) || has_row_scales(dtype) || has_blocks(dtype);
}
inline constexpr const char* kStoredDTypes = "f32, bf16, f16, i8, fp8_e4m3, q8_0 or q4_0";

inline float bf16_to_float(std::uint16_t bits) {
  return std::bit_cast<float>(static_cast<std::uint32_t>(bits) << 16);
}
float f16_to_float(std::uint16_t bits);
float fp8_to_float(std::uint8_t bits);

// These round to nearest even, once. bf16 and f16 overflow to infinity; e4m3 has none and
// saturates at 448.
std::uint16_t to_bf16(double value);
std::uint16_t to_f16(double value);
std::uint8_t to_fp8(double value);

// The nearest float32, as a double. Use it in place of two casts: when GCC 12 vectorizes a pair of
// those, it drops the rounding.
inline double round_to_float32(double value) {
  const volatile auto rounded = static_cast<float>(value);
  return rounded;
}

// Truncates and saturates; NaN gives 0.
template <class Int>
Int saturate_cast(double value) {
  using Limits = std::numeric_limits<Int>;
  if (std::isnan(value)) {
    return 0;
  }
  if (value <= static_cast<double>(Limits::min())) {
    return Limits::min();
  }
  return value >= static_cast<double>(Limits::max()) ? Limits::max() : static_cast<Int>(value);
}

template <class T>
T load_as(const void* base, std::int64_t offset) {
  T value;
  std::memcpy(&value, static_cast<const char*>(base) + offset * std::int64_t{sizeof(T)}, sizeof(T));
  return value;
}

// The element at `offset` elements from `base`. For integer and boolean dtypes; any non-zero
// boolean byte reads as 1.
inline std::int64_t load_int(const void* base, DType dtype, std::int64_t offset) {
  switch (dtype) {
    case DType::boolean:
      return load_as<std::uint8_t>(base, offset) != 0 ? 1 : 0;
    case DType::i8:
      return load_as<std::int8_t>(base, offset);
    case DType::u8:
      return load_as<std::uint8_t>(base, offset);
    case DType::i16:
      return load_as<std::int16_t>(base, offset);
    case DType::u16:
      return load_as<std::uint16_t>(base, offset);
    case DType::i32:
      return load_as<std::int32_t>(base, offset);
    case DType::u32:
      return load_as<std::uint32_t>(base, offset);
    default:
      return load_as<std::int64_t>(base, offset);
  }
}

// For a block type. `base` is the start of a block.
double load_from_blocks(const void* base, DType dtype, std::int64_t offset);

// For any dtype.
inline double load_double(const void* base, DType dtype, std::int64_t offset) {
  switch (dtype) {
    case DType::f32:
      return load_as<float>(base, offset);
    case DType::f64:
      return load_as<double>(base, offset);
    case DType::bf16:
      return bf16_to_float(load_as<std::uint16_t>(base, offset));
    case DType::f16:
      return f16_to_float(load_as<std::uint16_t>(base, offset));
    case DType::fp8_e4m3:
      return fp8_to_float(load_as<std::uint8_t>(base, offset));
    case DType::q8_0:
    case DType::q4_0:
      return load_from_blocks(base, dtype, offset);
    default:
      return static_cast<double>(load_int(base, dtype, offset));
  }
}

void store_double(void* base, DType dtype, std::int64_t offset, double value);

}  // namespace flexattn
