#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include "flexattn/export.h"

namespace flexattn {

/// Element types. Attention computes on f32, bf16 and f16. The numbers are stable.
///
/// q8_0 and q4_0 are block types, for keys and values. They are ggml's, byte for byte: an f16
/// scale, and then the codes of 32 neighbours along the last dimension. A scale below 2^-14 loses
/// precision as f16 does. Mods can capture any of the other types.
enum class DType {
  f32,       ///< IEEE single precision.
  bf16,      ///< bfloat16.
  f16,       ///< IEEE half precision.
  f64,       ///< IEEE double precision.
  boolean,   ///< One byte.
  i8,        ///< int8_t. A key or value is off by at most half of its row's scale.
  i16,       ///< int16_t.
  i32,       ///< int32_t.
  i64,       ///< int64_t.
  u8,        ///< uint8_t.
  u16,       ///< uint16_t.
  u32,       ///< uint32_t.
  fp8_e4m3,  ///< Up to 448. A value x is off by at most max(2^-4 |x|, 2^-10 scale).
  q8_0,      ///< 34 bytes a block, and off by at most 1/225 of its largest magnitude.
  q4_0       ///< 18 bytes a block, and off by at most 1/7.9 of its largest magnitude.
};

/// The bytes of one element. It throws for a block type.
FLEXATTN_API std::size_t size_of(DType dtype);
/// The bytes of `count` neighbouring elements, which for a block type are whole blocks.
FLEXATTN_API std::size_t size_of(DType dtype, std::int64_t count);
FLEXATTN_API std::string_view to_string(DType dtype);

/// Storage for one bfloat16. Conversion from float rounds to nearest even.
struct FLEXATTN_API BFloat16 {
  std::uint16_t bits = 0;  ///< The upper half of a float's bits.

  BFloat16() = default;
  explicit BFloat16(float value);
  /// The exact value.
  explicit operator float() const;
};

/// Storage for one IEEE half. Conversion from float rounds to nearest even.
struct FLEXATTN_API Float16 {
  std::uint16_t bits = 0;  ///< The sign, 5 bits of exponent and 10 of fraction.

  Float16() = default;
  explicit Float16(float value);
  /// The exact value.
  explicit operator float() const;
};

/// A C++ type that has a DType.
template <class T>
concept Element = std::is_same_v<std::remove_const_t<T>, float> ||
                  std::is_same_v<std::remove_const_t<T>, double> ||
                  std::is_same_v<std::remove_const_t<T>, BFloat16> ||
                  std::is_same_v<std::remove_const_t<T>, Float16> ||
                  (std::is_integral_v<T> && sizeof(T) <= (std::is_signed_v<T> ? 8 : 4));

/// The DType of a C++ type.
template <Element T>
constexpr DType dtype_of() {
  using U = std::remove_const_t<T>;
  if constexpr (std::is_same_v<U, BFloat16>) {
    return DType::bf16;
  } else if constexpr (std::is_same_v<U, Float16>) {
    return DType::f16;
  } else if constexpr (std::is_same_v<U, bool>) {
    return DType::boolean;
  } else if constexpr (std::is_floating_point_v<U>) {
    return sizeof(U) == 4 ? DType::f32 : DType::f64;
  } else if constexpr (sizeof(U) == 1) {
    return std::is_signed_v<U> ? DType::i8 : DType::u8;
  } else if constexpr (sizeof(U) == 2) {
    return std::is_signed_v<U> ? DType::i16 : DType::u16;
  } else if constexpr (sizeof(U) == 4) {
    return std::is_signed_v<U> ? DType::i32 : DType::u32;
  } else {
    return DType::i64;
  }
}

}  // namespace flexattn
