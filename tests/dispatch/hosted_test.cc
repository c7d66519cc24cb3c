// What a host that keeps its own cache passes: a dense additive mask, and lists of rows.

#include <gtest/gtest.h>

#include "flexattn/additive_mask.h"
#include "flexattn/gradients.h"
#include "support/allocations.h"
#include "support/errors.h"
#include "support/gradients.h"
#include "support/oracle.h"
#include "support/random.h"

namespace flexattn::test {
namespace {

using Int = std::int64_t;

// Causal with a window, a length for each batch entry, and perhaps holes and biases.
Tensor random_mask(Random& random, DType dtype, const Dims& sizes) {
  const Int window = random.pick<Int>({1, 40, 1000});
  const Int padding = random.between(0, sizes[3]);
  const bool holes = random.one_in(2);
  const bool adds = random.one_in(2);
  return tabulate(dtype, sizes, [&](const Dims& at) {
    const Int back = sizes[3] - padding / (at[0] + 1) - sizes[2] + at[2] + at[1] - at[3];
    if (back < 0 || back >= window || (holes && random.one_in(200))) {
      return -kInf;
    }
    return adds && random.one_in(300) ? random.bell() : random.one_in(500) ? -0.0 : 0.0;
  });
}

TEST(AdditiveMask, GivesWhatAddingItsValuesGives) {
  for (std::uint64_t seed = 0; seed < 40; ++seed) {
    Random random(seed);
    const Shape shape{4, 4, 2, random.pick<Int>({1, 5, 70}), random.pick<Int>({1, 64, 333})};
    const Dims sizes{random.pick<Int>({1, 2, 4}), random.pick<Int>({1, 1, 2, 4}), shape.q_len,
                     shape.kv_len};
    Tensor values = random_mask(random, kDTypes[seed % 3], sizes);
    if (random.one_in(4)) {
      values = values.transpose(2, 3).to(values.dtype()).transpose(2, 3);
    }
    Problem p(kDTypes[seed % 2], shape, {}, seed);
    p.options.score_mod = ScoreMod::parse("score + m[b % " + std::to_string(sizes[0]) + ", h % " +
                                              std::to_string(sizes[1]) + ", q, kv]",
                                          {Captured(values, "m")});
    const Oracle oracle(p);
    AdditiveMask mask(values, 4, 4);
    EXPECT_TRUE(mask.read());
    p.options = mask.options();
    EXPECT_TRUE(oracle.accepts_every_target(p)) << seed;
  }
}

TEST(AdditiveMask, SkipsHiddenBlocksAndAddsNoZeros) {
  const Tensor values = tabulate(DType::f16, {1, 1, 512, 1024},
                                 [](const Dims& at) { return at[3] <= at[2] + 100 ? 0 : -kInf; });
  AdditiveMask mask(values, 1, 2);
  mask.read({.threads = 2});
  const AttentionOptions options = mask.options();
  EXPECT_FALSE(options.score_mod.defined());
  EXPECT_EQ(options.kv_lens.get({0}), 612);
  EXPECT_EQ(options.block_mask.block(0, 1, 0, 2), BlockKind::full);
  EXPECT_EQ(options.block_mask.block(0, 1, 0, 3), BlockKind::partial);
  EXPECT_EQ(options.block_mask.block(0, 1, 0, 4), BlockKind::empty);

  EXPECT_FALSE(mask.read());
  values.set({0, 0, 3, 70}, 0.5);
  EXPECT_TRUE(mask.read());
  EXPECT_TRUE(mask.options().score_mod.defined());
  // Options that are still held stay as they were.
  for (const Int key : {700, 800}) {
    values.set({0, 0, 0, key}, 0);
    EXPECT_TRUE(mask.read());
    EXPECT_EQ(mask.options().kv_lens.get({0}), key + 1);
  }
  EXPECT_EQ(options.kv_lens.get({0}), 612);
  EXPECT_EQ(options.block_mask.block(0, 0, 0, 21), BlockKind::empty);
  EXPECT_EQ(count_allocations([&] { mask.read({.threads = 1}); }), 0);
}

// Every other reading lies at one address, and these all have the same lengths and mods.
TEST(AdditiveMask, ACallIsPlannedAgainForOtherValues) {
  for (const Target& target : cpu_targets()) {
    const Tensor values = Tensor::zeros(DType::f32, {1, 1, 3, 640});
    AdditiveMask mask(values, 1, 2);
    for (const Int first_shown : {600, 450, 300, 150, 1}) {
      fill(values, 0);
      fill(values.slice(3, 0, first_shown), -kInf);
      ASSERT_TRUE(mask.read());
      const Problem p(DType::f32, {1, 2, 1, 3, 640}, mask.options());
      const Outputs outputs = run(p, target.execution);
      EXPECT_TRUE(Oracle(p).accepts(outputs)) << first_shown << " on " << target.name;
      const Loss loss(p);
      const NamedGradients gradients = differentiate(p, loss, target.execution);
      EXPECT_TRUE(GradientOracle(p, loss).accepts(gradients))
          << first_shown << " on " << target.name;
    }
  }
}

TEST(AdditiveMask, MistakesAreNamed) {
  const Tensor values = Tensor::zeros(DType::f32, {2, 1, 3, 4});
  EXPECT_TRUE(is_refused({"batch of 3"}, [&] { AdditiveMask(values, 3, 1); }));
  EXPECT_TRUE(is_refused({"i32"}, [&] { AdditiveMask(values.to(DType::i32), 2, 1); }));
  EXPECT_TRUE(is_refused({"kv_len"}, [&] { AdditiveMask(values.select(0, 0), 2, 1); }));
  EXPECT_TRUE(is_refused({"not been read"}, [&] { AdditiveMask(values, 2, 1).options(); }));
}

TEST(KvRows, HaveTheBitsOfGatheredKeys) {
  for (std::uint64_t seed = 0; seed < 24; ++seed) {
    Random random(seed);
    const Shape shape{3, 4, 2, random.pick<Int>({1, 3, 70}), 300, 32};
    const Int jumps = random.pick<Int>({1, 9, 1000000});
    Int row = 0;
    const Tensor rows = tabulate(DType::i32, {3, 300}, [&](const Dims& at) {
      row = at[1] == 0 || random.one_in(jumps) ? random.between(0, 99) : row + 1;
      return at[0] == 1 && at[1] >= 130 ? -1 : static_cast<double>(row);
    });
    Problem gathered(kDTypes[seed % 3], shape,
                     {.score_mod = ScoreMod::parse("score + (kv - q) / 64"),
                      .kv_lens = integers({300, 130, seed % 2 == 0 ? 0 : 299})});
    Problem picked = gathered;
    picked.options.kv_rows = rows;
    for (Tensor Problem::* side : {&Problem::k, &Problem::v}) {
      const Tensor store = random_tensor(gathered.q.dtype(), {1, 400, 2, 32}, random.next());
      picked.*side = store.transpose(1, 2);
      for (Int at = 0; at < 900; ++at) {
        const Int from = std::max<Int>(0, static_cast<Int>(rows.get({at / 300, at % 300})));
        (gathered.*side)
            .select(0, at / 300)
            .select(1, at % 300)
            .copy_from(store.select(0, 0).select(0, from));
      }
    }
    const Oracle oracle(gathered);
    EXPECT_TRUE(oracle.accepts(run(picked, reference().execution))) << seed;
    for (const Target& target : cpu_targets()) {
      const Outputs outputs = run(picked, target.execution);
      EXPECT_TRUE(oracle.accepts(outputs)) << seed << " on " << target.name;
      EXPECT_TRUE(same_bits(outputs, run(gathered, target.execution))) << seed;
    }
  }
}

TEST(KvRows, MistakesAreNamed) {
  Problem p(DType::f32, {1, 1, 1, 2, 5});
  const auto refused = [&](const std::vector<std::string>& words, const Tensor& rows) {
    p.options.kv_rows = rows;
    return is_refused(words, [&] { run(p, {}); });
  };
  EXPECT_TRUE(refused({"kv_rows[0, 1] is 5"}, integers({0, 5}).view({1, 2})));
  EXPECT_TRUE(refused({"kv_rows[0, 0] is -1"}, integers({-1, 0}).view({1, 2})));
  EXPECT_TRUE(refused({"kv_rows", "[2, 1]"}, integers({0, 1}).view({2, 1})));
  p.options.kv_rows = integers({1, 2}).view({1, 2});
  const Outputs outputs = run(p, {});
  p.options.lse = outputs.lse;
  EXPECT_TRUE(fails_with(ErrorCode::unsupported, {"kv_rows"}, [&] {
    attention_backward(p.q, p.k, p.v, outputs.out, {.out = outputs.out}, p.options);
  }));
}

}  // namespace
}  // namespace flexattn::test
