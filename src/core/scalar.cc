#include "core/scalar.h"

#include <algorithm>
#include <array>

#include "core/check.h"

namespace flexattn {
namespace {

struct DTypeInfo {
  std::string_view name;
  std::size_t size;
};

const DTypeInfo& info(DType dtype) {
  static constexpr std::array<DTypeInfo, 15> kInfo = {{{"f32", 4},
                                                       {"bf16", 2},
                                                       {"f16", 2},
                                                       {"f64", 8},
                                                       {"bool", 1},
                                                       {"i8", 1},
                                                       {"i16", 2},
                                                       {"i32", 4},
                                                       {"i64", 8},
                                                       {"u8", 1},
                                                       {"u16", 2},
                                                       {"u32", 4},
                                                       {"fp8_e4m3", 1},
                                                       {"q8_0", 0},
                                                       {"q4_0", 0}}};
  const auto index = static_cast<std::size_t>(dtype);
  require(index < kInfo.size(), "unknown dtype number ", static_cast<int>(dtype));
  return kInfo[index];
}

// A small binary floating-point format. Codes above `largest` are infinity or NaN.
struct Format {
  int exponent_bits;
  int mantissa_bits;
  std::uint32_t largest;
  std::uint32_t overflow;  // The code of a value too large to hold.

  constexpr int min_exponent() const { return 2 - (1 << (exponent_bits - 1)); }
  constexpr std::uint32_t sign() const { return 1U << (exponent_bits + mantissa_bits); }
  constexpr std::uint32_t nan() const { return sign() - 1; }
};

constexpr Format kBf16{8, 7, 0x7F7F, 0x7F80};
constexpr Format kF16{5, 10, 0x7BFF, 0x7C00};
constexpr Format kFp8{4, 3, 0x7E, 0x7E};

double power_of_two(int exponent) {
  return std::bit_cast<double>(static_cast<std::uint64_t>(exponent + 1023) << 52);
}

template <const Format& kFormat>
std::uint32_t encode(double value) {
  const std::uint32_t sign = std::signbit(value) ? kFormat.sign() : 0;
  if (std::isnan(value)) {
    return sign | kFormat.nan();
  }
  const double magnitude = std::min(std::abs(value), 0x1p200);
  const int exponent =
      std::max(static_cast<int>(std::bit_cast<std::uint64_t>(magnitude) >> 52) - 1023,
               kFormat.min_exponent());
  // Adding 2^52 rounds to a whole number of units in the last place. The implicit leading one
  // stays in that number, and so carries into the exponent field.
  const double units = magnitude * power_of_two(kFormat.mantissa_bits - exponent) + 0x1p52;
  const auto code =
      (static_cast<std::uint32_t>(exponent - kFormat.min_exponent()) << kFormat.mantissa_bits) +
      static_cast<std::uint32_t>(std::bit_cast<std::uint64_t>(units));
  return sign | (code > kFormat.largest ? kFormat.overflow : code);
}

template <const Format& kFormat>
float decode(std::uint32_t bits) {
  const std::uint32_t code = bits & kFormat.nan();
  float magnitude = 0;
  if (code > kFormat.largest) {
    magnitude = code == kFormat.overflow ? std::numeric_limits<float>::infinity()
                                         : std::numeric_limits<float>::quiet_NaN();
  } else {
    const std::uint32_t steps = std::max(code >> kFormat.mantissa_bits, 1U) - 1;
    const std::uint32_t units = code - (steps << kFormat.mantissa_bits);
    const int exponent = static_cast<int>(steps) + kFormat.min_exponent() - kFormat.mantissa_bits;
    magnitude = static_cast<float>(units * power_of_two(exponent));
  }
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(magnitude) |
                              ((bits & kFormat.sign()) != 0 ? 0x80000000U : 0));
}

template <class T>
void store_as(void* base, std::int64_t offset, T value) {
  std::memcpy(static_cast<char*>(base) + offset * std::int64_t{sizeof(T)}, &value, sizeof(T));
}

}  // namespace

std::size_t size_of(DType dtype) {
  require(!has_blocks(dtype), "the elements of ", dtype, " come in blocks of ", kBlockValues,
          ", and cannot be used one by one");
  return info(dtype).size;
}

std::size_t size_of(DType dtype, std::int64_t count) {
  require(count >= 0 && count <= std::numeric_limits<std::int64_t>::max() / 8,
          "cannot count the bytes of ", count, " elements");
  require(!has_blocks(dtype) || count % kBlockValues == 0, dtype, " needs a multiple of ",
          kBlockValues, " elements, not ", count);
  return static_cast<std::size_t>(bytes_of(dtype, count));
}

double load_from_blocks(const void* base, DType dtype, std::int64_t offset) {
  const std::int64_t at = offset & (kBlockValues - 1);
  const std::int64_t index = (offset - at) / kBlockValues;
  if (dtype == DType::q8_0) {
    const auto& block = static_cast<const Q8Block*>(base)[index];
    return double{f16_to_float(block.scale.bits)} * block.codes[at];
  }
  const auto& block = static_cast<const Q4Block*>(base)[index];
  const int code = block.codes[at % 16] >> (at / 16 * 4) & 0xF;
  return double{f16_to_float(block.scale.bits)} * (code - 8);
}

std::string_view to_string(DType dtype) { return info(dtype).name; }

float f16_to_float(std::uint16_t bits) { return decode<kF16>(bits); }
float fp8_to_float(std::uint8_t bits) { return decode<kFp8>(bits); }
std::uint16_t to_bf16(double value) { return static_cast<std::uint16_t>(encode<kBf16>(value)); }
std::uint16_t to_f16(double value) { return static_cast<std::uint16_t>(encode<kF16>(value)); }
std::uint8_t to_fp8(double value) { return static_cast<std::uint8_t>(encode<kFp8>(value)); }

BFloat16::BFloat16(float value) : bits(to_bf16(value)) {}
BFloat16::operator float() const { return bf16_to_float(bits); }
Float16::Float16(float value) : bits(to_f16(value)) {}
Float16::operator float() const { return f16_to_float(bits); }

void store_double(void* base, DType dtype, std::int64_t offset, double value) {
  switch (dtype) {
    case DType::f32:
      return store_as(base, offset, static_cast<float>(value));
    case DType::f64:
      return store_as(base, offset, value);
    case DType::bf16:
      return store_as(base, offset, to_bf16(value));
    case DType::f16:
      return store_as(base, offset, to_f16(value));
    case DType::fp8_e4m3:
      return store_as(base, offset, to_fp8(value));
    case DType::boolean:
      return store_as(base, offset, value != 0);
    case DType::i8:
      return store_as(base, offset, saturate_cast<std::int8_t>(value));
    case DType::u8:
      return store_as(base, offset, saturate_cast<std::uint8_t>(value));
    case DType::i16:
      return store_as(base, offset, saturate_cast<std::int16_t>(value));
    case DType::u16:
      return store_as(base, offset, saturate_cast<std::uint16_t>(value));
    case DType::i32:
      return store_as(base, offset, saturate_cast<std::int32_t>(value));
    case DType::u32:
      return store_as(base, offset, saturate_cast<std::uint32_t>(value));
    case DType::i64:
      return store_as(base, offset, saturate_cast<std::int64_t>(value));
    case DType::q8_0:
    case DType::q4_0:
      fail(ErrorCode::invalid_argument, "the elements of ", dtype,
           " share a scale, and cannot be set one by one");
  }
}

}  // namespace flexattn
