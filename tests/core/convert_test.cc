#include "core/convert.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/check.h"
#include "core/isa.h"
#include "core/scalar.h"
#include "support/errors.h"
#include "support/random.h"

namespace flexattn::test {
namespace {

using Int = std::int64_t;

std::vector<DType> plain_dtypes() {
  std::vector<DType> dtypes(static_cast<int>(DType::q8_0));
  for (int i = 0; i < std::ssize(dtypes); ++i) {
    dtypes[i] = static_cast<DType>(i);
  }
  return dtypes;
}

// Values of every size, with ties of each narrow type and their nearest neighbours.
std::vector<double> hard_values() {
  constexpr double kInfinite = std::numeric_limits<double>::infinity();
  std::vector<double> values = {0.0, -0.0, kInfinite, -kInfinite, std::nan(""),
                                448, 464,  65520,     1e300};
  Random random(1);
  while (values.size() < 3000) {
    const int exponent =
        static_cast<int>(random.one_in(4) ? random.between(-150, 130) : random.between(-28, 34));
    const int bits = random.pick({4, 8, 11, 24});
    const double tie =
        std::ldexp(static_cast<double>(random.between(-(2 << bits), 2 << bits)), exponent - bits);
    values.insert(values.end(),
                  {tie, std::nextafter(tie, kInfinite), std::nextafter(tie, -kInfinite)});
  }
  return values;
}

TEST(Convert, EveryPairOfDTypesRoundsOnceOnEveryInstructionSet) {
  const std::vector<double> values = hard_values();
  const Int size = std::ssize(values);
  for (const DType from : plain_dtypes()) {
    std::vector<double> source(size);
    for (Int i = 0; i < size; ++i) {
      store_double(source.data(), from, i, values[i]);
    }
    for (const DType to : plain_dtypes()) {
      for (const Isa isa : cpu::usable_isas()) {
        for (const auto& [count, step] : {std::pair<Int, Int>(size, 1), {1024, 1}, {333, 3}}) {
          std::vector<double> target(size + 1);
          converters(isa).convert({source.data(), from, step}, {target.data(), to, step}, count);
          for (Int i = 0; i < size; ++i) {
            double rounded = 0;
            const bool written = i % step == 0 && i / step < count;
            store_double(&rounded, to, 0, written ? load_double(source.data(), from, i) : 0);
            const double expected = load_double(&rounded, to, 0);
            const double actual = load_double(target.data(), to, i);
            ASSERT_TRUE(std::isnan(expected)
                            ? std::isnan(actual)
                            : actual == expected && std::signbit(actual) == std::signbit(expected))
                << concat(from, " to ", to, " on ", isa) << ": element " << i << " is " << actual
                << ", not " << expected;
          }
        }
      }
    }
  }
}

// ggml's definitions, in scalar code.
void quantize(const float* values, Q8Block& block) {
  const float scale =
      std::abs(std::ranges::max(std::span(values, 32), {}, [](float x) { return std::abs(x); })) /
      127;
  block.scale = Float16(scale);
  for (int i = 0; i < 32; ++i) {
    block.codes[i] = static_cast<std::int8_t>(std::round(values[i] * (scale != 0 ? 1 / scale : 0)));
  }
}

void quantize(const float* values, Q4Block& block) {
  float extreme = 0;
  for (const float value : std::span(values, 32)) {
    extreme = std::abs(value) > std::abs(extreme) ? value : extreme;
  }
  const float scale = extreme / -8;
  block.scale = Float16(scale);
  const auto code = [&](int i) {
    return std::min(15, static_cast<int>(values[i] * (scale != 0 ? 1 / scale : 0) + 8.5F));
  };
  for (int i = 0; i < 16; ++i) {
    block.codes[i] = static_cast<std::uint8_t>(code(i) | code(i + 16) << 4);
  }
}

template <class Block>
void expect_ggmls_bytes(DType dtype, double steps) {
  constexpr Int kBlocks = 600;
  Random random(2);
  std::vector<float> values(kBlocks * 32);
  for (Int i = 32; i < std::ssize(values); ++i) {
    const auto most = static_cast<Int>(254 / (1 + i / 64 % 40));
    // Whole numbers give ties, in the rounding and for the largest magnitude.
    values[i] = static_cast<float>(
        i / 32 % 2 == 0 ? std::ldexp(random.bell(), static_cast<int>(i / 32 % 30) - 20)
                        : static_cast<double>(random.between(-most, most)));
  }
  std::vector<Block> expected(kBlocks);
  for (Int i = 0; i < kBlocks; ++i) {
    quantize(&values[i * 32], expected[i]);
  }
  for (const Isa isa : cpu::usable_isas()) {
    std::vector<Block> blocks(kBlocks);
    converters(isa).convert({values.data()}, {blocks.data(), dtype}, std::ssize(values));
    EXPECT_EQ(std::memcmp(blocks.data(), expected.data(), kBlocks * sizeof(Block)), 0)
        << to_string(isa);
    std::vector<float> back(values.size());
    converters(isa).convert({blocks.data(), dtype}, {back.data()}, std::ssize(values));
    for (Int i = 0; i < std::ssize(values); ++i) {
      const double largest = converters(isa).largest_magnitude({&values[i / 32 * 32]}, 32);
      ASSERT_EQ(back[i], load_double(blocks.data(), dtype, i)) << to_string(isa);
      ASSERT_LE(std::abs(back[i] - values[i]), largest / steps + 0x1p-18)
          << to_string(isa) << ", " << i;
    }
  }
}

TEST(Convert, BlocksHaveGgmlsBytesAndTheStatedError) {
  expect_ggmls_bytes<Q8Block>(DType::q8_0, 225);
  expect_ggmls_bytes<Q4Block>(DType::q4_0, 7.9);
}

TEST(Convert, ABlockThatNoScaleCanHoldIsNan) {
  for (const DType dtype : {DType::q8_0, DType::q4_0}) {
    for (const double bad : {std::nan(""), HUGE_VAL, -1e7}) {
      const Tensor values = Tensor::zeros(DType::f32, {64});
      values.set({40}, bad);
      values.set({3}, 8);
      const Tensor blocks = values.to(dtype);
      EXPECT_NEAR(blocks.get({3}), 8, 0.01);
      EXPECT_TRUE(std::isnan(blocks.get({32})) && std::isnan(blocks.get({40})));
    }
  }
}

TEST(Convert, ALargeStridedCopyReachesEveryElement) {
  std::vector<float> values(700 * 3 * 96);
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = static_cast<float>(i % 251);
  }
  const Tensor source = Tensor(values).view({700, 3, 96}).transpose(0, 1);
  const Tensor copy = source.to(DType::bf16);
  const auto* elements = copy.data_as<const BFloat16>();
  for (Int i = 0; i < copy.numel(); ++i) {
    ASSERT_EQ(static_cast<float>(elements[i]),
              values[(i / 96 % 700 * 3 + i / 96 / 700) * 96 + i % 96]);
  }
}

TEST(Blocks, ViewsKeepWholeBlocks) {
  const Tensor blocks = Tensor::zeros(DType::q8_0, {3, 5, 96});
  const auto* first = static_cast<const std::byte*>(blocks.data());
  EXPECT_EQ(blocks.select(0, 1).slice(1, 32, 96).data(), first + 16 * sizeof(Q8Block));
  EXPECT_EQ(as_bytes(blocks.transpose(0, 1)).strides(), Dims({102, 510, 1}));
  EXPECT_EQ(as_blocks(as_bytes(blocks), DType::q8_0).sizes(), blocks.sizes());
  EXPECT_EQ(blocks.view({15, 96}).unsqueeze(0).expand({2, 15, 96}).stride(1), 96);
  EXPECT_TRUE(is_refused({"q8_0", "16"}, [&] { blocks.slice(2, 16, 48); }));
  EXPECT_TRUE(is_refused({"q8_0", "multiple of 32"}, [&] { blocks.transpose(1, 2); }));
  EXPECT_TRUE(is_refused({"q8_0", "stride"}, [&] { blocks.slice(2, 0, 96, 3); }));
  EXPECT_TRUE(is_refused({"q8_0", "one by one"}, [&] { blocks.set({0, 0, 0}, 1); }));
  EXPECT_TRUE(is_refused({"q4_0", "18 bytes"}, [&] { as_blocks(as_bytes(blocks), DType::q4_0); }));
}

}  // namespace
}  // namespace flexattn::test
