#include "core/scalar.h"

#include <gtest/gtest.h>

#include <functional>
#include <utility>

#include "support/errors.h"

namespace flexattn::test {
namespace {

constexpr double kInf = std::numeric_limits<double>::infinity();

struct Format {
  const char* name;
  int exponent_bits;
  int mantissa_bits;
  std::uint32_t largest;   // The last finite code.
  std::uint32_t overflow;  // What a value that rounds past it becomes.
  std::function<std::uint32_t(double)> encode;
  std::function<double(std::uint32_t)> decode;

  std::uint32_t sign() const { return 1U << (exponent_bits + mantissa_bits); }

  // The textbook value of a code without its sign, as if no code were special.
  double value(std::uint32_t code) const {
    const int bias = (1 << (exponent_bits - 1)) - 1;
    const auto exponent = static_cast<int>(code >> mantissa_bits);
    const double fraction = std::ldexp(code % (1U << mantissa_bits), -mantissa_bits);
    return exponent == 0 ? std::ldexp(fraction, 1 - bias)
                         : std::ldexp(1 + fraction, exponent - bias);
  }
};

std::vector<Format> formats() {
  return {{"bf16", 8, 7, 0x7F7F, 0x7F80, to_bf16, bf16_to_float},
          {"f16", 5, 10, 0x7BFF, 0x7C00, to_f16, f16_to_float},
          {"e4m3", 4, 3, 0x7E, 0x7E, to_fp8, fp8_to_float}};
}

TEST(Scalar, EveryFiniteCodeHasItsValueAndRoundTrips) {
  for (const Format& format : formats()) {
    SCOPED_TRACE(format.name);
    for (std::uint32_t code = 0; code <= format.largest; ++code) {
      const double value = format.value(code);
      ASSERT_EQ(format.decode(code), value);
      ASSERT_EQ(format.decode(code | format.sign()), -value);
      ASSERT_EQ(format.encode(format.decode(code)), code);
      ASSERT_EQ(format.encode(format.decode(code | format.sign())), code | format.sign());
    }
  }
}

// The doubles beside a tie would fall on it if they were rounded to float first.
TEST(Scalar, RoundsOnceToNearestAndTiesToEven) {
  for (const Format& format : formats()) {
    SCOPED_TRACE(format.name);
    for (std::uint32_t below = 0; below <= format.largest; ++below) {
      const std::uint32_t above = below == format.largest ? format.overflow : below + 1;
      const std::uint32_t even = below % 2 == 0 ? below : above;
      const double tie = (format.value(below) + format.value(below + 1)) / 2;
      ASSERT_EQ(format.encode(std::nextafter(tie, 0.0)), below);
      ASSERT_EQ(format.encode(std::nextafter(tie, kInf)), above);
      ASSERT_EQ(format.encode(tie), even);
      ASSERT_EQ(format.encode(-tie), even | format.sign());
    }
  }
}

TEST(Scalar, OverflowUnderflowAndNan) {
  for (const Format& format : formats()) {
    SCOPED_TRACE(format.name);
    for (const double huge : {1e39, 1e300, std::numeric_limits<double>::max(), kInf}) {
      EXPECT_EQ(format.encode(huge), format.overflow);
      EXPECT_EQ(format.encode(-huge), format.overflow | format.sign());
    }
    EXPECT_EQ(format.encode(1e-300), 0);
    EXPECT_EQ(format.encode(-std::numeric_limits<double>::denorm_min()), format.sign());
    for (std::uint32_t code = format.overflow + 1; code < format.sign(); ++code) {
      ASSERT_TRUE(std::isnan(format.decode(code)));
      ASSERT_TRUE(std::isnan(format.decode(format.encode(format.decode(code | format.sign())))));
    }
  }
  EXPECT_EQ(bf16_to_float(0x7F80), kInf);
  EXPECT_EQ(f16_to_float(0xFC00), -kInf);
  EXPECT_EQ(fp8_to_float(to_fp8(kInf)), 448);
}

TEST(Scalar, PublicTypesConvert) {
  EXPECT_EQ(BFloat16(3.14159F).bits, 0x4049);
  EXPECT_EQ(static_cast<float>(BFloat16(3.14159F)), 3.140625F);
  EXPECT_EQ(Float16(65519.0F).bits, 0x7BFF);
  EXPECT_EQ(static_cast<float>(Float16(65520.0F)), kInf);
  // A NaN whose payload lies wholly in the dropped bits.
  EXPECT_TRUE(std::isnan(static_cast<float>(BFloat16(std::bit_cast<float>(0x7F800001U)))));
}

TEST(Scalar, IntegersTruncateAndSaturate) {
  const auto stored = [](DType dtype, double value) {
    std::int64_t cell = 0;
    store_double(&cell, dtype, 0, value);
    return load_int(&cell, dtype, 0);
  };
  const std::vector<std::pair<DType, std::pair<std::int64_t, std::int64_t>>> ranges = {
      {DType::i8, {INT8_MIN, INT8_MAX}},    {DType::i16, {INT16_MIN, INT16_MAX}},
      {DType::i32, {INT32_MIN, INT32_MAX}}, {DType::i64, {INT64_MIN, INT64_MAX}},
      {DType::u8, {0, UINT8_MAX}},          {DType::u16, {0, UINT16_MAX}},
      {DType::u32, {0, UINT32_MAX}}};
  for (const auto& [dtype, range] : ranges) {
    SCOPED_TRACE(to_string(dtype));
    EXPECT_EQ(stored(dtype, 7.9), 7);
    EXPECT_EQ(stored(dtype, -7.9), std::max<std::int64_t>(-7, range.first));
    EXPECT_EQ(stored(dtype, -kInf), range.first);
    EXPECT_EQ(stored(dtype, 0x1p63), range.second);
    EXPECT_EQ(stored(dtype, std::nan("")), 0);
  }
  EXPECT_EQ(stored(DType::boolean, 0.25), 1);
  const std::uint8_t untidy_true = 0x80;
  EXPECT_EQ(load_int(&untidy_true, DType::boolean, 0), 1);
}

TEST(Scalar, UnknownDTypeIsRefused) {
  EXPECT_TRUE(is_refused({"15"}, [] { size_of(static_cast<DType>(15)); }));
  EXPECT_TRUE(is_refused({"-1"}, [] { to_string(static_cast<DType>(-1)); }));
}

}  // namespace
}  // namespace flexattn::test
