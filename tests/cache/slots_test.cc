#include <gtest/gtest.h>
#include <sys/mman.h>

#include <bit>
#include <cmath>
#include <limits>
#include <numeric>

#include "core/scalar.h"
#include "flexattn/kv_cache.h"
#include "support/allocations.h"
#include "support/errors.h"
#include "support/oracle.h"
#include "support/pools.h"
#include "values.h"

namespace flexattn::test {
namespace {

constexpr std::array kDense = {DType::f32, DType::bf16, DType::f16};
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

bool has_scales(DType dtype) { return size_of(dtype) == 1; }
bool same_value(double a, double b) {
  return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
}

// Keys alone, in zeroed pages.
KeyValues key_pages(DType dtype, const Dims& sizes) {
  return {.k = Tensor::zeros(dtype, sizes),
          .k_scales = has_scales(dtype) ? Tensor::zeros(DType::f32, {sizes[0], sizes[1], sizes[2]})
                                        : Tensor()};
}

KeyValues both_pages(DType dtype, const Dims& sizes, std::int64_t v_dim) {
  const KeyValues k = key_pages(dtype, sizes);
  const KeyValues v = key_pages(dtype, {sizes[0], sizes[1], sizes[2], v_dim});
  return {k.k, v.k, k.k_scales, v.k_scales};
}

Tensor slots_of(std::initializer_list<int> slots) { return std::vector<int>(slots); }

// Stores a one-dimensional tensor as the only row of some pages.
KeyValues store_row(const Tensor& row, DType dtype) {
  KeyValues pages = key_pages(dtype, {1, 1, 1, row.numel()});
  write_slots(pages, slots_of({0}), row.view({1, 1, row.numel()}));
  return pages;
}

Tensor load_row(const KeyValues& pages, DType dtype = DType::f32) {
  const Tensor row = Tensor::empty(dtype, {1, 1, pages.k.numel()});
  read_slots(pages, slots_of({0}), row);
  return row.view({row.numel()});
}

void expect_same_values(const Tensor& actual, const Tensor& expected) {
  for (std::int64_t i = 0, count = expected.numel(); i < count; ++i) {
    const double got = load_double(actual.data(), actual.dtype(), i);
    const double wanted = load_double(expected.data(), expected.dtype(), i);
    ASSERT_TRUE(same_value(got, wanted)) << "element " << i << ": " << got << ", not " << wanted;
  }
}

// Every exponent, with each tie of the narrow formats and its two neighbours.
std::vector<float> hard_floats() {
  std::vector<float> values;
  for (std::uint32_t high = 0; high < 1U << 20; ++high) {
    for (const std::uint32_t nudge : {0U, 1U, ~0U}) {
      values.push_back(std::bit_cast<float>((high << 12) + nudge));
    }
  }
  return values;
}

TEST(Slots, FloatsRoundAsTheScalarConversionsDo) {
  const Tensor floats = hard_floats();
  std::vector<std::uint16_t> codes(1 << 16);
  std::iota(codes.begin(), codes.end(), 0);
  for (const DType narrow : {DType::bf16, DType::f16}) {
    expect_same_values(store_row(floats, narrow).k, floats.to(narrow));
    const Tensor all(codes.data(), narrow, {std::ssize(codes)});
    for (const DType other : kDense) {
      expect_same_values(store_row(all, other).k, all.to(other));
    }
  }
}

TEST(Slots, QuantizedCodesRoundToNearestEven) {
  for (const auto& [dtype, largest] : {std::pair(DType::i8, 127.0F), {DType::fp8_e4m3, 448.0F}}) {
    std::vector<float> values = hard_floats();
    std::erase_if(values, [limit = largest](float x) { return !(std::abs(x) <= limit); });
    const KeyValues pages = store_row(values, dtype);
    EXPECT_EQ(pages.k_scales.get({0, 0, 0}), 1);
    for (float& value : values) {
      value = dtype == DType::i8 ? std::nearbyint(value) : value;
    }
    const Tensor expected = Tensor(values).to(dtype);
    expect_same_values(pages.k, expected);
    expect_same_values(load_row(pages), expected);
  }
}

TEST(Slots, QuantizationErrorIsWithinItsBoundAtEveryMagnitude) {
  Random random(1);
  for (int exponent = -149; exponent <= 127; ++exponent) {
    std::vector<float> values(67);
    for (float& value : values) {
      value = static_cast<float>(std::ldexp(random.bell() / 3, exponent));
    }
    values[5] = std::ldexp(exponent % 2 != 0 ? std::nextafter(2.0F, 0.0F) : -1.0F, exponent);
    for (const DType dtype : {DType::i8, DType::fp8_e4m3}) {
      const Tensor back = load_row(store_row(values, dtype));
      const double scale = std::max(std::abs(values[5]) / (dtype == DType::i8 ? 127.0 : 448.0),
                                    double{std::numeric_limits<float>::min()});
      for (int i = 0; i < std::ssize(values); ++i) {
        const double bound =
            dtype == DType::i8 ? scale / 2 : std::max(std::abs(values[i]) / 16.0, scale / 1024);
        ASSERT_LE(std::abs(back.get({i}) - values[i]), bound * 1.0001) << exponent << ' ' << i;
      }
    }
  }
}

TEST(Slots, ZeroRowsStayZeroAndNonFiniteRowsBecomeNan) {
  for (const DType storage : {DType::i8, DType::fp8_e4m3}) {
    for (const DType dense : kDense) {
      for (const float odd : {0.0F, kNan, -kNan, kInfinity, -kInfinity}) {
        std::vector<float> values(37, odd == 0 ? 0.0F : 1.0F);
        values[11] = odd;
        expect_same_values(load_row(store_row(Tensor(values).to(dense), storage), dense),
                           std::vector<float>(37, odd == 0 ? 0 : kNan));
      }
    }
  }
}

// The same sizes with the dimensions in reverse order in memory, and the last one backwards.
Tensor scrambled(const Tensor& like) {
  if (!like.defined()) {
    return like;
  }
  const Tensor memory = Tensor::zeros(like.dtype(), {like.numel()});
  Dims strides = like.sizes();
  std::int64_t stride = 1;
  for (int dim = 0; dim < like.rank(); stride *= like.size(dim++)) {
    strides[dim] = stride;
  }
  std::int64_t& last = strides[like.rank() - 1];
  void* first = memory.select(0, last * (like.size(-1) - 1)).mutable_data();
  last = -last;
  Tensor result(first, like.dtype(), like.sizes(), {.strides = strides, .owner = memory.owner()});
  result.copy_from(like);
  return result;
}

TEST(Slots, BroadcastScalesAreReadAndLargeValuesClipped) {
  const auto pages_with = [](float first, float second) {
    const Tensor scales = Tensor(std::vector{first, second}).view({1, 2, 1}).expand({3, 2, 4});
    return KeyValues{.k = Tensor::zeros(DType::fp8_e4m3, {3, 2, 4, 4}), .k_scales = scales};
  };
  const Tensor k = Tensor(std::vector{1.0F, -3.1F, 1e9F, kInfinity, 1.0F, kNan, -1e9F, 0.01F});
  const KeyValues pages = pages_with(0.5F, 4.0F);
  write_slots(pages, slots_of({6}), k.view({1, 2, 4}));
  const Tensor read = Tensor::empty(DType::f32, {8});
  read_slots(pages, slots_of({6}), read.view({1, 2, 4}));
  expect_same_values(read, std::vector{1.0F, -3.0F, 224.0F, kNan, 1.0F, kNan, -1792.0F, 0x1p-7F});
  for (const float bad : {0.0F, -1.0F, kNan, kInfinity}) {
    EXPECT_TRUE(is_refused({"pages.k_scales", "positive"}, [&] {
      write_slots(pages_with(1.0F, bad), slots_of({6}), k.view({1, 2, 4}));
    }));
  }
}

TEST(Slots, TokensLandInTheirSlotsWhateverTheStrides) {
  Random random(2);
  const Tensor slots = slots_of({7, -1, 0, 11, -1, 5});
  for (const DType storage : kStorages) {
    for (const DType dense : kDense) {
      const Tensor k = random_floats({6, 2, 19}, random).to(dense);
      const Tensor v = random_floats({6, 2, 5}, random).to(dense);
      const KeyValues plain = both_pages(storage, {4, 2, 3, 19}, 5);
      const KeyValues odd = {scrambled(plain.k), scrambled(plain.v), scrambled(plain.k_scales),
                             scrambled(plain.v_scales)};
      write_slots(plain, slots, k, v);
      write_slots(odd, scrambled(slots), scrambled(k), scrambled(v));
      EXPECT_TRUE(same_bits(plain.k, odd.k) && same_bits(plain.v, odd.v));

      const Tensor back = scrambled(Tensor::zeros(dense, v.sizes()));
      read_slots(odd, slots, {}, back);
      const Tensor expected_pages = Tensor::zeros(storage, plain.v.sizes());
      const Tensor expected_back = Tensor::zeros(dense, v.sizes());
      for (const int token : {0, 2, 3, 5}) {
        const auto slot = static_cast<int>(slots.get({token}));
        for (int head = 0; head < 2; ++head) {
          const KeyValues row = store_row(v.select(0, token).select(0, head), storage);
          expected_pages.select(0, slot / 3)
              .select(0, head)
              .select(0, slot % 3)
              .copy_from(row.k.view({5}));
          expected_back.select(0, token).select(0, head).copy_from(load_row(row, dense));
        }
      }
      EXPECT_TRUE(same_bits(plain.v, expected_pages));
      EXPECT_TRUE(same_bits(back, expected_back));
    }
  }
}

TEST(Slots, LargeWritesAreSplitAndAllocateNothingOnceWarm) {
  Random random(3);
  std::vector<int> slots(1001);
  std::iota(slots.rbegin(), slots.rend(), 0);
  const Tensor k = random_floats({1001, 4, 64}, random);
  const KeyValues serial = key_pages(DType::i8, {63, 4, 16, 64});
  const KeyValues split = key_pages(DType::i8, {63, 4, 16, 64});
  SerialPool pool(3);
  write_slots(serial, slots, k, {}, {.threads = 1});
  EXPECT_EQ(count_allocations([&] { write_slots(split, slots, k, {}, {.pool = &pool}); }), 0);
  EXPECT_EQ(pool.most_tasks(), 3);
  EXPECT_TRUE(same_bits(serial.k, split.k) && same_bits(serial.k_scales, split.k_scales));

  const KeyValues exact = key_pages(DType::f32, {63, 4, 16, 64});
  const Tensor back = Tensor::zeros(DType::f32, k.sizes());
  write_slots(exact, slots, k);
  read_slots(exact, slots, back);
  EXPECT_TRUE(same_bits(back, k));
}

TEST(Slots, PagesMayLiePastElement2To31) {
  const std::int64_t count = (std::int64_t{1} << 22) + 2;
  const std::size_t bytes = count * 512 * 2;
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(memory, MAP_FAILED);
  const KeyValues pages{.k = Tensor(memory, DType::bf16, {count, 1, 8, 64})};
  Random random(4);
  const Tensor k = random_floats({1, 1, 64}, random).to(DType::bf16);
  write_slots(pages, std::vector<std::int64_t>{count * 8 - 1}, k);
  EXPECT_TRUE(same_bits(pages.k.select(0, count - 1).slice(1, 7, 8), k));
  munmap(memory, bytes);
}

TEST(Slots, BadCallsAreRefusedBeforeAnyWrite) {
  Random random(5);
  const KeyValues pages = both_pages(DType::f32, {2, 2, 4, 8}, 8);
  const KeyValues latent = {pages.k, pages.k.slice(3, 2, 6)};
  const KeyValues bytes = both_pages(DType::i8, {2, 2, 4, 8}, 8);
  const Tensor k = random_floats({3, 2, 8}, random);
  const Tensor slots = slots_of({0, 1, 2});
  const auto refused = [&](const std::string& words, const KeyValues& to, const Tensor& where,
                           const Tensor& keys, const Tensor& values) {
    EXPECT_TRUE(is_refused({words}, [&] { write_slots(to, where, keys, values); }));
  };
  refused("slots[2] is 8, but the pages have 8", pages, slots_of({0, 1, 8}), k, k);
  refused("slots[1] is -2", pages, slots_of({0, -2, 3}), k, k);
  refused("slot 5 is written twice", pages, slots_of({5, 1, 5}), k, k);
  refused("integers", pages, slots.to(DType::f32), k, k);
  refused("slots is not defined", pages, {}, k, k);
  refused("k is not defined", pages, slots, {}, k);
  refused("v is not defined", pages, slots, k, {});
  refused("v must be omitted", latent, slots, k, k.slice(2, 0, 4));
  refused("v must have sizes [3, 2, 8], but has [3, 2, 7]", pages, slots, k, k.slice(2, 0, 7));
  refused("not f64", pages, slots, k, k.to(DType::f64));
  refused("pages.k overlaps pages.v", {pages.k, pages.k.transpose(0, 1)}, slots, k, k);
  refused("pages.v overlaps v", pages, slots, k,
          pages.v.select(0, 1).transpose(0, 1).slice(0, 0, 3));
  refused("its elements overlap", {pages.k, pages.v.slice(0, 0, 1).expand({2, 2, 4, 8})}, slots, k,
          k);
  refused("const memory", {pages.k, Tensor(pages.v.data(), DType::f32, pages.v.sizes())}, slots, k,
          k);
  refused("pages.v_scales is not defined", {bytes.k, bytes.v, bytes.k_scales}, slots, k, k);
  refused("i8 and fp8_e4m3 only", {pages.k, pages.v, bytes.k_scales}, slots, k, k);
  refused("must be pages.k_scales", {bytes.k, bytes.k, bytes.k_scales, bytes.v_scales}, slots, k,
          {});
  EXPECT_TRUE(is_refused({"k overlaps v"}, [&] { read_slots(pages, slots, k, k); }));
  for (const Tensor& tensor : {pages.k, pages.v, bytes.k}) {
    EXPECT_TRUE(same_bits(tensor, Tensor::zeros(tensor.dtype(), tensor.sizes())));
  }
}

}  // namespace
}  // namespace flexattn::test
