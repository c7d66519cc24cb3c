// Keys and values of any stored types under any queries, in the dense call and in pages.

#include <gtest/gtest.h>

#include <numeric>

#include "core/blocks.h"
#include "core/check.h"
#include "core/scalar.h"
#include "flexattn/kv_cache.h"
#include "support/errors.h"
#include "support/guarded.h"
#include "support/oracle.h"
#include "support/random.h"

namespace flexattn::test {
namespace {

using Int = std::int64_t;

constexpr std::array kStored = {DType::q8_0, DType::q4_0, DType::i8, DType::fp8_e4m3,
                                DType::bf16, DType::f16,  DType::f32};

// It ends at a guard page. With `by_token`, a token's heads lie together, as ggml has them.
Tensor guarded_rows(DType dtype, Dims sizes, bool by_token) {
  if (by_token) {
    std::swap(sizes[1], sizes[2]);
    return guarded_rows(dtype, sizes, false).transpose(1, 2);
  }
  if (!has_blocks(dtype)) {
    return poisoned(dtype, sizes);
  }
  sizes[3] = bytes_of(dtype, sizes[3]);
  return as_blocks(poisoned(DType::u8, sizes), dtype);
}

struct Stored {
  // Leaves in `values`, which are f32, what it holds.
  Stored(const Tensor& values, DType dtype, bool by_token)
      : rows(guarded_rows(dtype, values.sizes(), by_token)) {
    const Dims& sizes = values.sizes();
    if (has_row_scales(dtype)) {
      scales = poisoned(DType::f32, {sizes[0], sizes[1], sizes[2]});
    }
    std::vector<Int> slots(sizes[2]);
    for (Int b = 0; b < sizes[0]; ++b) {
      std::iota(slots.begin(), slots.end(), b * sizes[2]);
      const Tensor tokens = values.select(0, b).transpose(0, 1);
      write_slots({.k = rows, .k_scales = scales}, slots, tokens);
      read_slots({.k = rows, .k_scales = scales}, slots, tokens);
    }
  }

  Tensor rows;
  Tensor scales;
};

struct Mixed {
  Mixed(Problem given, DType queries, DType keys, DType values, bool by_token = false)
      : wide(std::move(given)),
        q(guarded_copy(wide.q, queries)),
        k(wide.k, keys, by_token),
        v(wide.v, values, by_token) {
    wide.q.copy_from(q);
    wide.score_size.for_any_input = true;
  }

  Problem call() const {
    Problem problem = wide;
    problem.q = q;
    problem.k = k.rows;
    problem.v = v.rows;
    problem.options.k_scales = k.scales;
    problem.options.v_scales = v.scales;
    problem.out_dtype = q.dtype();
    return problem;
  }

  Oracle oracle() const { return {wide, q.dtype(), k.rows.dtype(), v.rows.dtype()}; }

  Problem wide;
  Tensor q;
  Stored k;
  Stored v;
};

// A GPU takes keys and values of one type, without blocks.
std::vector<Target> targets_for(const Problem& problem) {
  const bool one_type = problem.k.dtype() == problem.v.dtype() && !has_blocks(problem.k.dtype());
  return one_type ? targets() : cpu_targets();
}

void expect_within_bound(const Mixed& mixed) {
  const Oracle oracle = mixed.oracle();
  const Problem call = mixed.call();
  for (const Target& target : targets_for(call)) {
    EXPECT_TRUE(oracle.accepts(run(call, target.execution)))
        << target.name << ", "
        << concat(call.q.dtype(), " over ", call.k.dtype(), " and ", call.v.dtype()) << ": "
        << mixed.wide.describe();
  }
}

AttentionOptions random_options(Random& random, const Shape& shape) {
  AttentionOptions options{.q_offset = shape.kv_len - shape.q_len};
  const char* mask = random.pick({"", "q >= kv", "(q >= kv) & (q - kv < 70)", "kv // 8 % 3 != 1"});
  const char* score = random.pick({"", "", "score + (kv - q) / 8", "9 * tanh(score / 9)"});
  options.mask_mod = *mask != 0 ? MaskMod::parse(mask) : MaskMod();
  options.score_mod = *score != 0 ? ScoreMod::parse(score) : ScoreMod();
  return options;
}

TEST(Stored, EveryPairOfTypesUnderEveryQueryDType) {
  for (std::uint64_t seed = 0; seed < 5 * kStored.size() * kStored.size(); ++seed) {
    if (!takes_turn()) {
      continue;
    }
    Random random(seed);
    const DType keys = kStored[seed % kStored.size()];
    const DType values = kStored[seed / kStored.size() % kStored.size()];
    const auto dim = [&](DType dtype) {
      return has_blocks(dtype) ? random.pick({32, 64, 96, 128, 160}) : random.pick({7, 48, 64, 80});
    };
    Shape shape{.batch = random.between(1, 2),
                .kv_heads = random.between(1, 2),
                .q_len = random.pick({1, 1, 2, 3, 11, 40, 70}),
                .kv_len = random.pick({1, 17, 33, 127, 200, 301}),
                .qk_dim = dim(keys),
                .v_dim = dim(values)};
    shape.heads = shape.kv_heads * random.pick({1, 3, 4});
    const DType queries =
        kDTypes[std::array{1, 1, 1, 0, 2}[seed / kStored.size() / kStored.size()]];
    expect_within_bound({{DType::f32, shape, random_options(random, shape), seed},
                         queries,
                         keys,
                         values,
                         random.one_in(2)});
  }
}

TEST(Stored, LongRowsAndSplitKeys) {
  for (const DType dtype : {DType::i8, DType::q8_0, DType::q4_0}) {
    for (const Shape& shape : {Shape{1, 4, 1, 1, 4500, 64}, Shape{1, 5, 1, 1, 70, 1120, 288},
                               Shape{1, 1, 1, 66, 70, 576, 512}}) {
      expect_within_bound({{DType::f32, shape}, DType::bf16, dtype, dtype});
    }
  }
}

// Rounding such keys to bf16 would be off by whole units.
TEST(Stored, LargeScoresStayExactToTheStoredKeys) {
  for (const DType dtype : {DType::i8, DType::fp8_e4m3, DType::q8_0, DType::q4_0}) {
    Problem problem(DType::f32, {1, 1, 1, 70, 150, 64}, {.scale = 8});
    problem.v =
        tabulate(DType::f32, problem.v.sizes(), [](const Dims& at) { return 1 + at[2] % 5; });
    expect_within_bound({problem, DType::bf16, dtype, dtype});
  }
}

TEST(Stored, BlocksOfVeryDifferentSizes) {
  for (const DType dtype : {DType::q8_0, DType::q4_0}) {
    for (const Int q_len : {1, 70}) {
      Problem problem(DType::f32, {1, 2, 1, q_len, 90, 128});
      problem.v = tabulate(DType::f32, problem.v.sizes(), [&](const Dims& at) {
        return problem.v.get(at) * std::array{1e-4, 0.0, 1.0, 3e3}[(at[3] / 32 + at[2] / 5) % 4];
      });
      fill(problem.k.slice(3, 32, 64), 0);
      expect_within_bound({problem, DType::bf16, dtype, dtype});
    }
  }
}

TEST(Stored, AHiddenBlockThatIsNotFiniteChangesNoBit) {
  constexpr Int kHidden = 41;
  for (const DType dtype : {DType::q8_0, DType::q4_0}) {
    for (const DType queries : {DType::bf16, DType::f32}) {
      for (const Int q_len : {1, 5, 70}) {
        const Mixed mixed({DType::f32,
                           {1, 2, 1, q_len, 150, 96},
                           {.mask_mod = MaskMod::parse("(kv != 41) | (h == 1)")}},
                          queries, dtype, dtype);
        const Problem call = mixed.call();
        std::vector<Outputs> before;
        for (const Target& target : cpu_targets()) {
          before.push_back(run(call, target.execution));
        }
        for (const Tensor& rows : {call.v, call.k}) {
          const Tensor block = rows.select(2, kHidden).slice(2, 32, 64);
          block.copy_from(Tensor(&kNan, {}).expand(block.sizes()));
          for (std::size_t i = 0; i < before.size(); ++i) {
            const Outputs after = run(call, cpu_targets()[i].execution);
            EXPECT_TRUE(same_bits(after.slice(1, 0, 1), before[i].slice(1, 0, 1)))
                << cpu_targets()[i].name << ", " << to_string(dtype) << ", " << q_len;
            EXPECT_TRUE(is_all(after.out.select(1, 1).slice(2, 32, 64), kNan));
          }
        }
      }
    }
  }
}

TEST(Stored, PagesOfAnySizeGiveTheDenseCallsBits) {
  constexpr Int kKeys = 240;
  for (const DType dtype : {DType::i8, DType::q8_0, DType::q4_0}) {
    for (const Int q_len : {1, 70}) {
      const Mixed mixed({DType::f32, {1, 4, 2, q_len, kKeys, 64}}, DType::bf16, DType::q8_0, dtype,
                        true);
      for (const Int page_size : {1, 24, 80}) {
        const Int count = kKeys / page_size;
        const auto paged = [&](const Tensor& dense) {
          Dims sizes = dense.sizes();
          sizes[0] = 2;
          sizes[1] = count;
          sizes[2] = page_size;
          return dense.view(sizes).transpose(0, 1);
        };
        std::vector<Int> table(count);
        std::iota(table.begin(), table.end(), 0);
        const KeyValues kv{paged(mixed.k.rows),
                           paged(mixed.v.rows),
                           {},
                           mixed.v.scales.defined() ? paged(mixed.v.scales) : Tensor()};
        for (const Target& target : cpu_targets()) {
          const Tensor out = poisoned(DType::bf16, {1, 4, q_len, 64});
          attention(as_ragged(mixed.q), kv, as_ragged(out),
                    {.q_starts = integers({0, q_len}),
                     .kv_lens = integers({kKeys}),
                     .page_table = Tensor(table).unsqueeze(0)},
                    {.execution = target.execution});
          EXPECT_TRUE(same_bits(out, run(mixed.call(), target.execution).out))
              << target.name << ", " << to_string(dtype) << ", pages of " << page_size;
        }
      }
    }
  }
}

// Inputs that bf16 holds show that nothing else is lost; others, that the rounding is all that is.
TEST(Products, Bf16KeepsTheBoundOfTheRoundedInputs) {
  for (const DType dtype : {DType::f32, DType::f16}) {
    for (const DType stored : {dtype, DType::bf16, DType::q8_0, DType::fp8_e4m3}) {
      for (const Int q_len : {1, 7, 100}) {
        const Problem plain(DType::f32, {1, 4, 2, q_len, 170, 96}, {.products = Products::bf16});
        const Mixed any(plain, dtype, stored, stored);
        const Tensor expected = run(any.wide, reference().execution).out;
        for (const Target& target : cpu_targets()) {
          EXPECT_TRUE(compare("out", run(any.call(), target.execution).out, expected,
                              [](Int /*element*/) { return 0.01; }))
              << target.name;
        }
        for (const Tensor& input : {plain.q, plain.k, plain.v}) {
          input.copy_from(input.to(DType::bf16));
        }
        const Mixed held(plain, dtype, stored, stored);
        const Oracle oracle(held.wide, DType::bf16, stored, stored);
        for (const Target& target : cpu_targets()) {
          EXPECT_TRUE(oracle.accepts(run(held.call(), target.execution)))
              << target.name << ", " << to_string(dtype) << " over " << to_string(stored) << ", "
              << q_len;
        }
      }
    }
  }
}

TEST(Stored, AHiddenValueThatOverflowsOnTheWayAffectsNoRow) {
  for (const DType stored : {DType::f32, DType::i8, DType::fp8_e4m3}) {
    for (const Products products : {Products::exact, Products::bf16}) {
      const AttentionOptions options{.mask_mod = MaskMod::parse("kv != 5"), .products = products};
      const Mixed mixed({DType::f32, {1, 1, 1, 64, 64, 64}, options}, DType::f32, DType::bf16,
                        stored);
      for (const Target& target : cpu_targets()) {
        const Problem call = mixed.call();
        const Tensor huge = (stored == DType::f32 ? call.v : call.options.v_scales).select(2, 5);
        fill(huge, 1);
        const Outputs expected = run(call, target.execution);
        fill(huge, stored == DType::f32 ? 3.4e38 : stored == DType::i8 ? 4e36 : 1e36);
        EXPECT_TRUE(same_bits(run(call, target.execution), expected))
            << concat(target.name, " ", stored);
      }
    }
  }
}

TEST(Stored, IntegerProductsKeepInfiniteQueriesAndHugeScales) {
  for (const Target& target : cpu_targets()) {
    Problem p(DType::bf16, {1, 1, 1, 1, 8, 64});
    fill(p.k, 127);
    const Tensor keys = p.k;
    p.k = keys.to(DType::i8);
    p.options.k_scales = tabulate(DType::f32, {1, 1, 8}, [](const Dims&) { return 0x1p104; });
    fill(p.q, 0x1p-100);
    p.options.scale = 0x1p-17;
    EXPECT_TRUE(is_all(run(p, target.execution).lse, 127.0 / 128 + std::log(8), 1e-4))
        << target.name;
    p.q.set({0, 0, 0, 0}, kInf);
    EXPECT_TRUE(is_all(run(p, target.execution).out, kNan)) << target.name;
    p.k = keys.to(DType::q8_0);
    p.options.k_scales = {};
    EXPECT_TRUE(is_all(run(p, target.execution).out, kNan)) << target.name;
  }
}

TEST(Stored, MistakesAreNamed) {
  const Mixed mixed({DType::f32, {1, 1, 1, 2, 40, 64}}, DType::bf16, DType::i8, DType::q4_0);
  const auto refused = [&](const std::vector<std::string>& words, const auto& change) {
    Problem call = mixed.call();
    change(call);
    return is_refused(words, [&] { run(call, {}); });
  };
  EXPECT_TRUE(refused({"k_scales"}, [](Problem& call) { call.options.k_scales = {}; }));
  EXPECT_TRUE(refused({"v_scales", "q4_0"},
                      [](Problem& call) { call.options.v_scales = call.options.k_scales; }));
  EXPECT_TRUE(refused({"v", "i32"}, [](Problem& call) { call.v = call.v.to(DType::i32); }));
  EXPECT_TRUE(refused({"products", "7"},
                      [](Problem& call) { call.options.products = static_cast<Products>(7); }));
  EXPECT_TRUE(is_refused({"q8_0", "head size", "multiple of 32", "80"},
                         [] { Tensor::zeros(DType::f32, {1, 1, 4, 80}).to(DType::q8_0); }));
  EXPECT_TRUE(is_refused({"q4_0", "table"}, [&] { Captured(mixed.v.rows, "t"); }));
}

}  // namespace
}  // namespace flexattn::test
