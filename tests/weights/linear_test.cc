#include "flexattn/linear.h"

#include <gtest/gtest.h>

#include <cmath>

#include "core/check.h"
#include "support/allocations.h"
#include "support/errors.h"
#include "support/indices.h"
#include "support/oracle.h"
#include "support/pools.h"
#include "support/random.h"

namespace flexattn::test {
namespace {

using Int = std::int64_t;

constexpr std::initializer_list<DType> kFloats = {DType::f32, DType::bf16, DType::f16};
constexpr std::initializer_list<DType> kStored = {DType::f32, DType::bf16, DType::f16, DType::i8};

// Calls `test` for each stored dtype on each CPU target: our instruction sets, and oneDNN.
void for_each_kernel(const std::function<void(const FreezeOptions&)>& test) {
  for (const Target& target : cpu_targets()) {
    for (const DType dtype : kStored) {
      SCOPED_TRACE(concat(target.name, ", ", dtype));
      test({.dtype = dtype, .execution = target.execution});
    }
  }
}

Tensor product(const Tensor& x, const FrozenWeight& weight, const LinearOptions& options = {},
               DType dtype = DType::f32) {
  Tensor out = poisoned(dtype, {x.size(0), weight.out_features()});
  linear(x, weight, out, options);
  return out;
}

// The documented bound, against float64.
testing::AssertionResult within_bound(const Tensor& out, const Tensor& x, const Tensor& weight,
                                      const LinearOptions& options = {}) {
  const auto doubles = [&](const Tensor& tensor, const Dims& sizes) {
    return tensor.defined() ? tensor.expand(sizes).to(DType::f64)
                            : Tensor::zeros(DType::f64, sizes);
  };
  const Tensor tensors[] = {doubles(out, out.sizes()), doubles(x, x.sizes()),
                            doubles(weight, weight.sizes()), doubles(options.bias, out.sizes()),
                            doubles(options.residual, out.sizes())};
  const auto values = [&](int which) { return tensors[which].data_as<const double>(); };
  const Int outputs = weight.size(0);
  const Int inputs = weight.size(1);
  const double unit = unit_roundoff(out.dtype());
  const double steps = std::min(1.0 * inputs, 256.0) + 1.0 * inputs / 256 + 8;
  for (Int at = 0; at < out.numel(); ++at) {
    const double* row = values(1) + at / outputs * inputs;
    const double* feature = values(2) + at % outputs * inputs;
    double exact = values(3)[at] + values(4)[at];
    double mass = std::abs(values(3)[at]) + std::abs(values(4)[at]);
    for (Int k = 0; k < inputs; ++k) {
      exact += row[k] * feature[k];
      mass += std::abs(row[k] * feature[k]);
    }
    const double bound =
        unit * std::abs(exact) + steps * 0x1p-24 * mass + (out.dtype() == DType::f16 ? 0x1p-25 : 0);
    if (!(std::abs(values(0)[at] - exact) <= bound)) {
      return testing::AssertionFailure() << "row " << at / outputs << ", feature " << at % outputs
                                         << " is " << values(0)[at] << ", not " << exact;
    }
  }
  return testing::AssertionSuccess();
}

TEST(Linear, RandomProblemsAreWithinTheBound) {
  std::uint64_t seed = 0;
  for_each_kernel([&](FreezeOptions freezing) {
    for (Int problem = 0; problem < setting("FLEXATTN_TEST_PROBLEMS", 24); ++problem) {
      Random random(++seed);
      const auto values = [&](const Dims& sizes, DType dtype) {
        return guarded_copy(random_tensor(dtype, sizes, random.next()), dtype,
                            random.pick(kLayouts));
      };
      const Int outputs = random.pick<Int>({0, 1, 15, 17, 48, 64, 65, 130});
      const Int inputs = random.pick<Int>({0, 1, 2, 3, 7, 63, 64, 65, 256, 257, 322, 581});
      Dims sizes = random.pick<Dims>({{}, {0}, {2}, {3}, {4}, {5}, {6}, {7}, {2, 1, 3, 2}, {7, 7}});
      sizes.push_back(inputs);
      SCOPED_TRACE(concat("seed ", seed, ": ", sizes, " to ", outputs));

      Tensor weight = values({outputs, inputs}, random.pick(kFloats));
      weight.copy_from(prune_blocks(weight, {.sparsity = random.pick({0.0, 0.0, 40.0, 100.0})}));
      freezing.execution.threads = static_cast<int>(random.between(1, 2));
      const FrozenWeight frozen = FrozenWeight::freeze(weight, freezing);
      const Tensor stored = frozen.unpack();
      if (freezing.dtype != DType::i8) {
        ASSERT_TRUE(same_bits(stored, weight.to(frozen.dtype()).to(DType::f32)));
      }

      const Tensor x = values(sizes, random.pick(kFloats));
      sizes[sizes.size() - 1] = outputs;
      const LinearOptions options{
          .bias = random.one_in(2) ? values({outputs}, random.pick({DType::bf16, DType::f64}))
                                   : Tensor(),
          .residual = random.one_in(2) ? values(sizes, random.pick(kFloats)) : Tensor()};
      const Tensor out = poisoned(random.pick(kFloats), sizes, random.pick(kLayouts));
      linear(x, frozen, out, options);
      ASSERT_TRUE(within_bound(out, x, stored, options));
      poison(out);
      ASSERT_TRUE(is_poisoned(out)) << "written between the output's elements";
    }
  });
}

TEST(Linear, OnePackedCopyGivesARowTheSameBitsInAnyCompany) {
  const Tensor all = random_tensor(DType::bf16, {1030, 330}, 1);
  for_each_kernel([&](const FreezeOptions& freezing) {
    const Tensor original = random_tensor(DType::f32, {70, 330}, 2);
    const FrozenWeight frozen = FrozenWeight::freeze(original, freezing);
    const Tensor stored = frozen.unpack();
    poison(original);

    // More rows than one pass takes.
    const Tensor together = product(all, frozen, {.execution = {.threads = 1}});
    ASSERT_TRUE(within_bound(together.slice(0, 0, 1030, 7), all.slice(0, 0, 1030, 7), stored));
    SerialPool many(7);
    SpawningPool three(3);
    for (const Int rows : {8, 1, 500, 2, 3, 4, 5, 6, 19, 20, 25, 49}) {
      const Execution execution{.pool = rows % 2 == 0 ? static_cast<ThreadPool*>(&many) : &three};
      EXPECT_TRUE(
          same_bits(product(all.slice(0, 1030 - rows, 1030), frozen, {.execution = execution}),
                    together.slice(0, 1030 - rows, 1030)))
          << rows;
    }
    EXPECT_EQ(many.most_tasks(), 7);
  });
}

// Deeper than any provider takes in one piece, with rows of each dtype at each place in a tile.
TEST(Linear, DeepWeightsStayOnTheirProviderAtTheirOwnSize) {
  const Tensor weight = random_tensor(DType::bf16, {192, 2400}, 1);
  const Tensor values = random_tensor(DType::f32, {2400}, 2);
  for_each_kernel([&](const FreezeOptions& freezing) {
    const FrozenWeight frozen = FrozenWeight::freeze(weight, freezing);
    EXPECT_EQ(frozen.provider(), freezing.execution.gemm);
    EXPECT_LE(frozen.bytes(), 1.02 * weight.numel() * size_of(frozen.dtype()));
    const Tensor stored = frozen.unpack();
    for (const DType dtype : {DType::f32, DType::bf16}) {
      const Tensor x = values.to(dtype).expand({1, 2400});
      const Tensor alone = product(x, frozen);
      EXPECT_TRUE(within_bound(alone, x, stored));
      EXPECT_TRUE(same_bits(product(x.expand({33, 2400}), frozen), alone.expand({33, 192})));
    }
  });
}

TEST(Linear, LongSumsKeepSmallTerms) {
  // One running float32 sum would stop at the first term, since each later one is half its ulp.
  constexpr Int kInputs = 1 << 14;
  const Tensor x =
      tabulate(DType::bf16, {1, kInputs}, [](const Dims& i) { return i[1] == 0 ? 0x1p24 : 1; });
  const float one = 1;
  for_each_kernel([&](const FreezeOptions& freezing) {
    const FrozenWeight frozen =
        FrozenWeight::freeze(Tensor(&one, {}).expand({1, kInputs}), freezing);
    EXPECT_TRUE(within_bound(product(x, frozen), x, frozen.unpack()));
  });
}

// A kernel that reads on past a strip's end meets the next strip, and zero times that is NaN.
TEST(Linear, AnInfiniteWeightReachesOnlyItsOwnOutput) {
  const Tensor x = random_tensor(DType::bf16, {20, 37}, 1);
  const Tensor weight = random_tensor(DType::bf16, {48, 37}, 2);
  fill(weight.slice(0, 16, 48), kInf);
  for_each_kernel([&](const FreezeOptions& freezing) {
    if (freezing.dtype != DType::i8) {
      const FrozenWeight frozen = FrozenWeight::freeze(weight, freezing);
      EXPECT_TRUE(
          within_bound(product(x, frozen).slice(1, 0, 16), x, frozen.unpack().slice(0, 0, 16)));
    }
  });
}

TEST(Linear, OutMayBeXAndTheResidual) {
  for_each_kernel([&](const FreezeOptions& freezing) {
    const FrozenWeight frozen =
        FrozenWeight::freeze(random_tensor(DType::f32, {70, 70}, 1), freezing);
    for (const Int rows : {1, 1100}) {
      const Tensor x = random_tensor(DType::bf16, {rows, 70}, 2);
      const Tensor expected = product(x, frozen, {.residual = x}, DType::bf16);
      ASSERT_TRUE(within_bound(expected, x, frozen.unpack(), {.residual = x}));
      const Tensor residual = guarded_copy(x, DType::bf16);
      linear(x, frozen, residual, {.residual = residual});
      EXPECT_TRUE(same_bits(residual, expected));
      linear(x, frozen, x, {.residual = x});
      EXPECT_TRUE(same_bits(x, expected));
    }
  });
}

TEST(Linear, AllocatesNothingWithABoundedWorkspace) {
  for_each_kernel([&](const FreezeOptions& freezing) {
    const FrozenWeight frozen =
        FrozenWeight::freeze(random_tensor(DType::f32, {90, 131}, 1), freezing);
    SerialPool pool(3);
    for (const Int rows : {1, 13, 150}) {
      const Tensor x = random_tensor(DType::bf16, {rows, 131}, 2);
      const Tensor out = poisoned(DType::f32, {rows, 90});
      const auto bytes = static_cast<Int>(frozen.workspace_bytes(rows, {.pool = &pool}));
      const Tensor memory = poisoned(DType::u8, {bytes + 1});
      const LinearOptions options{
          .workspace = std::span(static_cast<std::byte*>(memory.mutable_data()) + 1, bytes),
          .execution = {.pool = &pool}};
      const auto allocations = count_allocations([&] { linear(x, frozen, out, options); });
      EXPECT_TRUE(allocations == 0 || !never_allocates(freezing.execution)) << allocations;
      EXPECT_TRUE(same_bits(out, product(x, frozen)));
    }
    EXPECT_LT(frozen.workspace_bytes(std::numeric_limits<Int>::max(), {.threads = 2}), 2 << 20);
  });
}

TEST(Freeze, StacksSlicesOfALargerTensor) {
  const Tensor large = random_tensor(DType::bf16, {200, 300}, 1);
  const Tensor slice = large.slice(0, 3, 133).slice(1, 5, 295, 2);
  const Tensor parts[] = {slice.slice(0, 0, 7).to(DType::f32), slice.slice(0, 7, 7),
                          slice.slice(0, 7, 100), slice.slice(0, 100, 130).to(DType::f64)};
  const Tensor x = random_tensor(DType::f32, {3, 145}, 2);
  for_each_kernel([&](const FreezeOptions& freezing) {
    const Tensor expected = product(x, FrozenWeight::freeze(slice.to(DType::bf16), freezing));
    EXPECT_TRUE(same_bits(product(x, FrozenWeight::freeze(slice, freezing)), expected));
    EXPECT_TRUE(same_bits(product(x, FrozenWeight::freeze(parts, freezing)), expected));
  });
}

TEST(Freeze, QuantizesEachFeatureToHalfAStep) {
  const double sizes[] = {1, 0, 1e-20, 3e30};
  const Tensor weight = tabulate(DType::f32, {4, 77}, [&](const Dims& i) {
    return sizes[i[0]] * (i[1] == 70 ? -1 : std::sin(i[1]));
  });
  const Tensor codes = tabulate(DType::i8, {4, 77}, [](const Dims& i) { return 3 * i[1] - 128; });
  const Tensor scales(std::vector<float>{0.5, -2, 0, 4});
  for_each_kernel([&](FreezeOptions freezing) {
    if (freezing.dtype == DType::i8) {
      const Tensor stored = FrozenWeight::freeze(weight, freezing).unpack();
      for_each_index(weight.sizes(), [&](const Dims& i) {
        ASSERT_NEAR(stored.get(i), weight.get(i), sizes[i[0]] * (i[1] == 70 ? 1e-6 : 0.5001 / 127));
      });
    }
    freezing.scales = scales;
    const FrozenWeight given =
        FrozenWeight::freeze(guarded_copy(codes, DType::i8, Layout::strided), freezing);
    const Tensor expected = tabulate(
        DType::f32, {4, 77}, [&](const Dims& i) { return codes.get(i) * scales.get({i[0]}); });
    EXPECT_TRUE(same_bits(given.unpack(), expected));
    EXPECT_TRUE(within_bound(product(codes.to(DType::f16), given), codes, expected));
  });
}

TEST(Freeze, ZeroBlocksAreNeitherStoredNorMultiplied) {
  // Of 3 x 4 blocks, the first row keeps the second and the last, and the last row keeps the first.
  const Tensor weight = tabulate(DType::f32, {192, 256}, [](const Dims& i) {
    const Int block = i[0] / 64 * 4 + i[1] / 64;
    return block == 1 || block == 3 || (i[0] == 191 && i[1] == 63) ? 127 : -0.0;
  });
  for_each_kernel([&](const FreezeOptions& freezing) {
    const FrozenWeight frozen = FrozenWeight::freeze(weight, freezing);
    EXPECT_EQ(frozen.provider(), GemmProvider::builtin);
    EXPECT_EQ(frozen.sparsity(), 75);
    EXPECT_LT(frozen.bytes(), size_of(frozen.dtype()) * 3 * 64 * 64 + 2048);
    for (const Int rows : {1, 50}) {
      const Tensor x = tabulate(DType::bf16, {rows, 256}, [](const Dims&) { return 1; });
      const Tensor out = product(x, frozen);
      EXPECT_TRUE(is_all(out.slice(1, 0, 64), 128 * 127));
      EXPECT_TRUE(is_all(out.slice(1, 64, 128), 0));

      // As in a dense product, and in that row alone.
      x.set({rows - 1, 70}, kInf);
      const Tensor spoilt = product(x, frozen);
      EXPECT_TRUE(same_bits(spoilt.slice(0, 0, rows - 1), out.slice(0, 0, rows - 1)));
      EXPECT_EQ(spoilt.get({rows - 1, 0}), kInf);
      EXPECT_TRUE(is_all(spoilt.select(0, rows - 1).slice(0, 64, 192), kNan));
      x.set({rows - 1, 0}, kNan);
      EXPECT_TRUE(is_all(product(x, frozen).select(0, rows - 1), kNan));
    }
  });
}

#if defined(__linux__) && !defined(__SANITIZE_ADDRESS__)
TEST(Freeze, HoldsOneCopyAndGivesItBack) {
  const auto resident = [] { return static_cast<double>(resident_bytes()); };
  const Tensor weight = random_tensor(DType::bf16, {1090}, 1).expand({1000, 1090});
  for (const GemmProvider gemm : system_info().gemm_providers) {
    const FreezeOptions freezing{.execution = {.threads = 1, .gemm = gemm}};
    std::vector<FrozenWeight> frozen(16, FrozenWeight::freeze(weight, freezing));
    const double before = resident();
    for (int i = 0; i < 16; ++i) {
      frozen.push_back(FrozenWeight::freeze(weight, freezing));
    }
    constexpr double kBytes = 16 * 1000 * 1090 * 2;
    EXPECT_NEAR(resident() - before, kBytes, 0.05 * kBytes);
    frozen.resize(1);
    EXPECT_NEAR(resident() - before, 0, 0.05 * kBytes);
  }
}
#endif

TEST(Prune, ClearsTheBlocksOfLeastMeanSquare) {
  // The ragged blocks have small sums, but that does not count against them.
  const double blocks[2][3] = {{2, -1, 3}, {kNan, 1, 2.5}};
  const auto make = [&](double least) {
    return tabulate(DType::f16, {3, 7}, [&](const Dims& i) {
      const double value = blocks[i[0] / 2][i[1] / 3];
      return std::abs(value) < least ? 0 : value;
    });
  };
  const Tensor weight = guarded_copy(make(0), DType::f16, Layout::transposed);
  for (const auto& [sparsity, least] : {std::pair(0.0, 0.0), {30, 2}, {50, 2.5}, {83, 4}}) {
    EXPECT_TRUE(same_bits(prune_blocks(weight, {sparsity, 2, 3}), make(least))) << sparsity;
  }
  EXPECT_TRUE(is_all(prune_blocks(weight, {100, std::numeric_limits<Int>::max(), 1}), 0));
  EXPECT_TRUE(same_bits(weight, make(0)));
}

TEST(Freeze, RefusesBadInput) {
  const Tensor w = Tensor::zeros(DType::f32, {2, 3});
  const Tensor codes = w.to(DType::i8);
  const Tensor nans = poisoned(DType::f32, {2, 3});
  const struct {
    std::vector<std::string> words;
    std::vector<Tensor> parts;
    FreezeOptions options = {};
  } cases[] = {
      {{"at least one part"}, {}},
      {{"not defined"}, {Tensor()}},
      {{"[out_features, in_features]", "[3]"}, {w.select(0, 0)}},
      {{"host", "cuda"}, {Tensor(w.data(), DType::f32, {2, 3}, {.device = {DeviceType::cuda}})}},
      {{"floats or i8", "i32"}, {w.to(DType::i32)}},
      {{"dtype", "f64"}, {w.to(DType::f64)}},
      {{"dtype", "fp8_e4m3"}, {w}, {.dtype = DType::fp8_e4m3}},
      {{"part 1", "[3, 2]", "3 input"}, {w, w.transpose(0, 1)}},
      {{"part 1", "f16", "give the dtype"}, {w, w.to(DType::f16)}},
      {{"part 1", "i8"}, {w, codes}, {.dtype = DType::i8}},
      {{"needs its scales"}, {codes}},
      {{"scales", "f32"}, {w}, {.scales = w.select(1, 0)}},
      {{"scales", "[2]", "[3]"}, {codes}, {.scales = w.select(0, 0)}},
      {{"scales", "finite"}, {codes}, {.scales = nans.select(1, 0)}},
      {{"feature 2", "not finite"}, {w, nans}, {.dtype = DType::i8}},
      {{"f16", "feature 2", "70000"},
       {w, Tensor(std::vector<float>{1, std::nanf(""), 70000}).view({1, 3})},
       {.dtype = DType::f16}},
      {{"thread count", "-1"}, {w}, {.execution = {.threads = -1}}},
  };
  for (const auto& bad : cases) {
    EXPECT_TRUE(is_refused(bad.words, [&] { FrozenWeight::freeze(bad.parts, bad.options); }));
  }
  EXPECT_TRUE(fails_with(ErrorCode::limit_exceeded, {"elements"}, [&] {
    FrozenWeight::freeze(Tensor::zeros(DType::f32, {}).expand({1 << 20, 1 << 20}));
  }));
  EXPECT_TRUE(is_refused({"not defined"}, [] { FrozenWeight().sparsity(); }));
  EXPECT_TRUE(is_refused({"-1"}, [&] { FrozenWeight::freeze(w).workspace_bytes(-1); }));
  EXPECT_TRUE(is_refused({"sparsity", "101"}, [&] { prune_blocks(w, {.sparsity = 101}); }));
  EXPECT_TRUE(is_refused({"sparsity"}, [&] { prune_blocks(w, {.sparsity = kNan}); }));
  EXPECT_TRUE(is_refused({"0 x 64"}, [&] { prune_blocks(w, {.block_rows = 0}); }));
  EXPECT_TRUE(is_refused({"floats", "i8"}, [&] { prune_blocks(codes, {}); }));
}

TEST(Linear, RefusesBadInputBeforeWriting) {
  const FrozenWeight frozen = FrozenWeight::freeze(random_tensor(DType::f32, {4, 4}, 1));
  const Tensor x = Tensor::zeros(DType::f32, {4, 4});
  const Tensor memory = poisoned(DType::f32, {5, 4});
  const Tensor out = memory.slice(0, 0, 4);
  std::byte small[8];
  const struct {
    std::vector<std::string> words;
    Tensor x;
    Tensor out;
    LinearOptions options = {};
  } cases[] = {
      {{"x is not defined"}, {}, out},
      {{"out is not defined"}, x, {}},
      {{"x must be", "f64"}, x.to(DType::f64), out},
      {{"[..., 4]", "[4, 3]"}, x.slice(1, 0, 3), out},
      {{"[..., 4]", "[]"}, Tensor::zeros(DType::f32, {}), out},
      {{"out", "[4, 4]", "[5, 4]"}, x, memory},
      {{"const"}, x, Tensor(out.data(), DType::f32, {4, 4})},
      {{"elements overlap"}, x, out.select(0, 0).expand({4, 4})},
      {{"out overlaps x"}, memory.slice(0, 1, 5), out},
      {{"out overlaps x"}, out.transpose(0, 1), out},
      {{"out overlaps residual"}, x, out, {.residual = memory.slice(0, 1, 5)}},
      {{"out overlaps bias"}, x, out, {.bias = out.select(0, 1)}},
      {{"bias", "[4]", "[4, 4]"}, x, out, {.bias = x}},
      {{"residual", "floats", "i32"}, x, out, {.residual = x.to(DType::i32)}},
      {{"workspace has 8 bytes"}, x, out, {.workspace = small}},
      {{"workspace overlaps x"},
       x,
       out,
       {.workspace = std::span(static_cast<std::byte*>(x.mutable_data()), 8)}},
  };
  for (const auto& bad : cases) {
    EXPECT_TRUE(is_refused(bad.words, [&] { linear(bad.x, frozen, bad.out, bad.options); }));
  }
  EXPECT_TRUE(is_refused({"weight is not defined"}, [&] { linear(x, {}, out); }));
  EXPECT_TRUE(is_poisoned(memory));
}

}  // namespace
}  // namespace flexattn::test
