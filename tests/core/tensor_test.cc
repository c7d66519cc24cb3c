#include "flexattn/tensor.h"

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <set>

#include "core/overlap.h"
#include "support/errors.h"
#include "support/indices.h"
#include "support/random.h"

namespace flexattn::test {
namespace {

using Values = std::vector<double>;

// 0, 1, 2, ... in row-major order.
Tensor counting(const Dims& sizes) {
  Tensor tensor = Tensor::empty(DType::f32, sizes);
  std::iota(tensor.data_as<float>(), tensor.data_as<float>() + tensor.numel(), 0.0F);
  return tensor;
}

Values values_of(const Tensor& tensor) {
  Values values;
  for_each_index(tensor.sizes(), [&](const Dims& index) { values.push_back(tensor.get(index)); });
  return values;
}

// Each element's address, in row-major order.
std::vector<std::intptr_t> addresses(const Tensor& tensor) {
  std::vector<std::intptr_t> result;
  for_each_index(tensor.sizes(), [&](const Dims& index) {
    const auto offset =
        std::inner_product(index.begin(), index.end(), tensor.strides().begin(), 0L);
    result.push_back(reinterpret_cast<std::intptr_t>(tensor.data()) +
                     offset * static_cast<std::int64_t>(size_of(tensor.dtype())));
  });
  return result;
}

// A small view with any strides, near the middle of `memory`.
Tensor random_view(Random& random, std::vector<double>& memory) {
  const DType dtype = random.pick({DType::u8, DType::bf16, DType::f32, DType::f64});
  Dims sizes;
  Dims strides;
  for (std::int64_t rank = random.between(0, 4); rank > 0; --rank) {
    sizes.push_back(random.one_in(30) ? 0 : random.between(1, 4));
    strides.push_back(random.between(-20, 20));
  }
  auto* middle = reinterpret_cast<std::byte*>(&memory[memory.size() / 2]);
  return {middle + random.between(-20, 20) * static_cast<std::int64_t>(size_of(dtype)),
          dtype,
          sizes,
          {.strides = strides}};
}

TEST(Tensor, BorrowsOrOwnsItsMemory) {
  std::vector<std::int16_t> borrowed = {1, 2, 3};
  Tensor(borrowed).set({1}, 9);
  EXPECT_EQ(borrowed[1], 9);
  EXPECT_EQ(Tensor(borrowed).owner(), nullptr);
  EXPECT_FALSE(Tensor(std::as_const(borrowed)).writable());

  Tensor tail = Tensor(std::vector<double>{4, 5, 6}).slice(0, 1, 3);
  const std::weak_ptr<const void> owner = tail.owner();
  EXPECT_EQ(values_of(tail), (Values{5, 6}));
  EXPECT_FALSE(owner.expired());
  tail = Tensor();
  EXPECT_TRUE(owner.expired());
  EXPECT_FALSE(tail.defined());

  const Tensor zeros = Tensor::zeros(DType::bf16, {2, 3});
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(zeros.data()) % 64, 0);
  EXPECT_EQ(values_of(zeros), Values(6, 0));
  EXPECT_EQ(Tensor::zeros(DType::f32, {}).numel(), 1);
  EXPECT_EQ(Tensor(static_cast<float*>(nullptr), {4, 0}).numel(), 0);
}

TEST(Tensor, ViewsPickTheRightElements) {
  const Tensor matrix = counting({3, 4});
  EXPECT_EQ(values_of(matrix.slice(-1, 1, 4, 2)), (Values{1, 3, 5, 7, 9, 11}));
  EXPECT_EQ(values_of(matrix.slice(0, 1, 3, INT64_MAX)), (Values{4, 5, 6, 7}));
  EXPECT_EQ(matrix.slice(0, 3, 3).sizes(), (Dims{0, 4}));
  EXPECT_EQ(values_of(matrix.select(1, 2)), (Values{2, 6, 10}));
  EXPECT_EQ(matrix.select(0, 2).select(0, 1).get({}), 9);
  EXPECT_EQ(values_of(matrix.slice(1, 0, 2).transpose(0, -1)), (Values{0, 4, 8, 1, 5, 9}));
  EXPECT_EQ(matrix.unsqueeze(0).sizes(), (Dims{1, 3, 4}));
  EXPECT_EQ(matrix.unsqueeze(-1).sizes(), (Dims{3, 4, 1}));
  EXPECT_EQ(values_of(matrix.unsqueeze(1)), values_of(matrix));
  EXPECT_EQ(values_of(counting({2, 1}).expand({2, 2, 2})), (Values{0, 0, 1, 1, 0, 0, 1, 1}));
  EXPECT_EQ(counting({1}).expand({0}).numel(), 0);
  const Tensor reversed(matrix.data_as<float>() + 3, {4}, {.strides = {-1}});
  EXPECT_EQ(values_of(reversed.slice(0, 1, 4, 2)), (Values{2, 0}));

  EXPECT_TRUE(matrix.slice(0, 1, 2).transpose(0, 1).is_contiguous());
  EXPECT_TRUE(matrix.slice(1, 0, 0).is_contiguous());
  EXPECT_FALSE(matrix.slice(1, 0, 3).is_contiguous());
  EXPECT_FALSE(reversed.is_contiguous());
}

// Whether strides exist under which `sizes` visits `order`.
bool is_viewable(const std::vector<std::intptr_t>& order, const Dims& sizes) {
  Dims steps = sizes;
  std::int64_t span = 1;
  for (int dim = sizes.size() - 1; dim >= 0; span *= sizes[dim--]) {
    steps[dim] = sizes[dim] > 1 ? order[span] - order[0] : 0;
  }
  bool viewable = true;
  auto address = order.begin();
  for_each_index(sizes, [&](const Dims& index) {
    viewable &=
        *address++ == std::inner_product(index.begin(), index.end(), steps.begin(), order[0]);
  });
  return viewable;
}

TEST(Tensor, ViewSucceedsExactlyWhenNoCopyIsNeeded) {
  Random random(1);
  int refused = 0;
  for (int round = 0; round < 3000; ++round) {
    Tensor source = counting({random.between(1, 4), random.between(1, 6), random.between(1, 6)});
    for (std::int64_t edits = random.between(0, 2); edits > 0; --edits) {
      const int dim = random.pick({0, 1, 2});
      source = random.pick({source.transpose(0, dim), source.slice(dim, 0, source.size(dim), 2),
                            source.slice(0, 0, 1).expand(source.sizes())});
    }
    Dims sizes;
    std::int64_t left = source.numel();
    while (sizes.size() < 3 && !random.one_in(4)) {
      sizes.push_back(std::gcd(left, random.between(1, 12)));
      left /= sizes[sizes.size() - 1];
    }
    sizes.push_back(left);
    SCOPED_TRACE(to_string(source.sizes()) + to_string(source.strides()) + to_string(sizes));
    if (is_viewable(addresses(source), sizes)) {
      ASSERT_EQ(addresses(source.view(sizes)), addresses(source));
    } else {
      ++refused;
      ASSERT_TRUE(is_refused({"without a copy"}, [&] { source.view(sizes); }));
    }
  }
  EXPECT_GT(refused, 300);
  EXPECT_LT(refused, 2700);
}

TEST(Tensor, ConvertsAndCopies) {
  const Tensor source(std::vector<double>{-300.7, 0, 1.00390625, 1e6});
  EXPECT_EQ(values_of(source.to(DType::bf16)), (Values{-300, 0, 1, 999424}));
  EXPECT_EQ(values_of(source.to(DType::f16)), (Values{-300.75, 0, 1.00390625, HUGE_VAL}));
  EXPECT_EQ(values_of(source.to(DType::fp8_e4m3)), (Values{-288, 0, 1, 448}));
  EXPECT_EQ(values_of(source.to(DType::i8)), (Values{-128, 0, 1, 127}));
  EXPECT_EQ(values_of(source.to(DType::boolean)), (Values{1, 0, 1, 1}));
  // A double cannot hold this one.
  EXPECT_EQ(*Tensor(std::vector{INT64_MAX - 1}).to(DType::i64).data_as<std::int64_t>(),
            INT64_MAX - 1);

  const Tensor turned = counting({2, 3}).transpose(0, 1);
  for (const DType dtype : {DType::f32, DType::u16}) {
    EXPECT_TRUE(turned.to(dtype).is_contiguous());
    EXPECT_EQ(values_of(turned.to(dtype)), (Values{0, 3, 1, 4, 2, 5}));
  }
  EXPECT_EQ(turned.select(0, 1).select(0, 1).to(DType::f16).get({}), 4);
}

TEST(Tensor, CopiesBetweenOverlappingViews) {
  const Tensor row = counting({5});
  row.slice(0, 1, 5).copy_from(row.slice(0, 0, 4));
  EXPECT_EQ(values_of(row), (Values{0, 0, 1, 2, 3}));
  const Tensor square = counting({2, 2});
  square.copy_from(square.transpose(0, 1));
  EXPECT_EQ(values_of(square), (Values{0, 2, 1, 3}));
}

TEST(Tensor, MisuseIsAnErrorThatShowsTheValues) {
  const Tensor matrix = counting({3, 4});
  float* data = matrix.data_as<float>();
  const Tensor constant(static_cast<const float*>(data), {3, 4});
  const Tensor on_gpu(data, {4}, {.device = {DeviceType::cuda, 1}});
  const std::vector<std::pair<std::string, std::function<void()>>> misuses = {
      {"[2, -1]", [&] { Tensor::empty(DType::f32, {2, -1}); }},
      {"null", [&] { return Tensor(static_cast<float*>(nullptr), {1}); }},
      {"aligned", [&] { return Tensor(reinterpret_cast<char*>(data) + 2, DType::f32, {1}); }},
      {"strides [1]", [&] { return Tensor(data, {3, 4}, {.strides = {1}}); }},
      {"dimension 2", [&] { matrix.size(2); }},
      {"dimension -3", [&] { matrix.transpose(0, -3); }},
      {"dimension 3", [&] { matrix.unsqueeze(3); }},
      {"[2, 5)", [&] { matrix.slice(1, 2, 5); }},
      {"[2, 1)", [&] { matrix.slice(1, 2, 1); }},
      {"step 0", [&] { matrix.slice(1, 0, 1, 0); }},
      {"select 3", [&] { matrix.select(0, 3); }},
      {"[3, 8]", [&] { matrix.expand({3, 8}); }},
      {"to [4]", [&] { matrix.expand({4}); }},
      {"[5, 2]", [&] { matrix.view({5, 2}); }},
      {"[0, 4]", [&] { matrix.get({0, 4}); }},
      {"[-1, 0]", [&] { matrix.set({-1, 0}, 1); }},
      {"index [0]", [&] { matrix.get({0}); }},
      {"i32", [&] { matrix.data_as<std::int32_t>(); }},
      {"[4, 3]", [&] { matrix.copy_from(matrix.transpose(0, 1)); }},
      {"overlap", [&] { matrix.select(0, 0).expand({3, 4}).copy_from(matrix); }},
      {"const", [&] { constant.data_as<float>(); }},
      {"const", [&] { constant.slice(0, 0, 1).set({0, 0}, 1); }},
      {"const", [&] { constant.copy_from(matrix); }},
      {"cuda:1", [&] { on_gpu.get({0}); }},
      {"cuda:1", [&] { on_gpu.to(DType::f16); }},
      {"not defined", [&] { Tensor().to(DType::f32); }},
      {"not defined", [&] { Tensor().mutable_data(); }},
  };
  for (const auto& [word, call] : misuses) {
    EXPECT_TRUE(is_refused({word}, call)) << word;
  }
  const std::vector<std::function<void()>> past_limits = {
      [&] { Tensor::empty(DType::u8, {1, 1, 1, 1, 1, 1, 1, 1, 1}); },
      [&] { Tensor::empty(DType::f32, {INT64_MAX, INT64_MAX}); },
      [&] { counting({1}).expand({1L << 32, 1L << 32}); },
      [&] { return Tensor(data, {2}, {.strides = {INT64_MIN}}); },
  };
  for (const auto& call : past_limits) {
    EXPECT_TRUE(fails_with(ErrorCode::limit_exceeded, {}, call));
  }
  EXPECT_EQ(values_of(matrix), values_of(counting({3, 4})));
}

TEST(Overlap, AgreesWithBruteForce) {
  Random random(2);
  std::vector<double> memory(1024);
  const auto bytes_of = [](const Tensor& tensor) {
    std::set<std::intptr_t> bytes;
    for (const std::intptr_t address : addresses(tensor)) {
      for (std::size_t i = 0; i < size_of(tensor.dtype()); ++i) {
        bytes.insert(address + static_cast<std::intptr_t>(i));
      }
    }
    return bytes;
  };
  int interleaved = 0;
  for (int round = 0; round < 10000; ++round) {
    const Tensor a = random_view(random, memory);
    const Tensor b = random_view(random, memory);
    const auto bytes = bytes_of(a);
    const bool shared =
        std::ranges::any_of(bytes_of(b), [&](auto at) { return bytes.contains(at); });
    ASSERT_EQ(overlaps(a, b), shared) << round;
    ASSERT_EQ(overlaps_itself(a), bytes.size() < a.numel() * size_of(a.dtype())) << round;
    ASSERT_TRUE(address_range(a) ==
                (bytes.empty() ? Span{} : Span{*bytes.begin(), *bytes.rbegin() + 1}));
    interleaved += !shared && !address_range(a).intersect(address_range(b)).empty() ? 1 : 0;
  }
  EXPECT_GT(interleaved, 1000);
}

// The search is bounded, and must not give up on the layouts that models use.
TEST(Overlap, SeparatesThePartsOfALargeFusedProjection) {
  BFloat16 first;
  const Tensor fused(&first, {64, 131072, 48, 128});
  const Tensor q = fused.slice(2, 0, 32).transpose(1, 2);
  EXPECT_FALSE(overlaps(q, fused.slice(2, 32, 40).transpose(1, 2)));
  EXPECT_TRUE(overlaps(q, fused.slice(2, 31, 40).transpose(1, 2)));
  EXPECT_FALSE(overlaps_itself(q));
  EXPECT_FALSE(overlaps(fused.slice(3, 0, 128, 2), fused.slice(3, 1, 128, 2)));
}

}  // namespace
}  // namespace flexattn::test
