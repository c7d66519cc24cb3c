// Products::int8.

#include <cmath>

#include "core/check.h"
#include "dispatch/cached.h"
#include "support/gradients.h"
#include "support/oracle.h"
#include "support/pools.h"

namespace flexattn::test {
namespace {

using Int = std::int64_t;

constexpr double kUsualError = 0.03;

Problem int8_problem(DType dtype, const Shape& shape, AttentionOptions options = {}) {
  options.products = Products::int8;
  options.q_offset = shape.kv_len - shape.q_len;
  return {dtype, shape, options};
}

bool multiplies_bytes(const Problem& problem, const Execution& execution) {
  return make_plan(problem, execution).explain().find("int8 products: in ") != std::string::npos;
}

// Where `explain` says that the usual products run, they must.
void expect_close(const Problem& problem) {
  const Outputs expected = run(problem, reference().execution);
  Problem usual = problem;
  usual.options.products = Products::bf16;
  for (const Target& target : cpu_targets()) {
    SCOPED_TRACE(concat(problem.describe(), " on ", target.name));
    const Outputs got = run(problem, target.execution);
    EXPECT_LT(relative_error(got.out, expected.out), kUsualError);
    EXPECT_TRUE(compare("lse", got.lse, expected.lse, [](Int /*row*/) { return 0.05; }));
    EXPECT_EQ(static_cast<bool>(same_bits(got, run(usual, target.execution))),
              !multiplies_bytes(problem, target.execution));
  }
}

TEST(Int8, TakesAnyShape) {
  Int round = 0;
  for (const Shape& shape :
       {Shape{1, 1, 1, 130, 256, 64}, Shape{1, 2, 1, 67, 301, 80, 53}, Shape{1, 9, 1, 15, 264, 67},
        Shape{1, 1, 1, 129, 257, 256, 3}, Shape{1, 128, 1, 1, 1700, 24, 40},
        Shape{2, 2, 2, 1, 300, 64}, Shape{1, 1, 1, 130, 100, 64}}) {
    Problem problem = int8_problem(kDTypes[round++ % 3], shape);
    problem.options.q_offset = 0;
    problem.k = guarded_copy(problem.k, problem.k.dtype(),
                             round % 2 == 0 ? Layout::strided : Layout::token_major);
    expect_close(problem);
  }
}

TEST(Int8, TakesAnyMod) {
  const std::pair<const char*, const char*> cases[] = {
      {"q >= kv", "score + (kv - q) / (64 + h)"},
      {"(q >= kv) & (q - kv < 600)", "5 * tanh(score / 5)"},
      {"(kv < 384) | ((q + kv) % 3 == 0)", "where(kv == 300, -inf, -score)"}};
  for (const auto& [mask, score] : cases) {
    expect_close(int8_problem(DType::bf16, {1, 2, 1, 70, 700, 64},
                              {.score_mod = ScoreMod::parse(score),
                               .mask_mod = MaskMod::parse(mask),
                               .sinks = random_tensor(DType::f32, {2}, 1)}));
  }
}

TEST(Int8, TakesPagesOfAnyType) {
  const Problem problem =
      int8_problem(DType::bf16, {1, 2, 1, 70, 400, 64}, {.mask_mod = MaskMod::parse("q >= kv")});
  problem.k.select(3, 5).copy_from(
      tabulate(DType::bf16, {1, 1, 400}, [](const Dims& at) { return 50 + at[2] % 2; }));
  Problem usual = problem;
  usual.options.products = Products::exact;
  for (const DType stored : {DType::bf16, DType::i8, DType::fp8_e4m3, DType::q4_0}) {
    const Tensor expected = run_cached(problem, stored, reference().execution);
    for (const Target& target : cpu_targets()) {
      const Tensor got = run_cached(problem, stored, target.execution);
      EXPECT_LT(relative_error(got, expected), kUsualError) << concat(target.name, " ", stored);
      EXPECT_EQ(static_cast<bool>(same_bits(got, run_cached(usual, stored, target.execution))),
                !multiplies_bytes(problem, target.execution));
    }
  }
}

TEST(Int8, RunsWhereItGains) {
  const Problem problem = int8_problem(DType::bf16, {1, 1, 1, 128, 256, 64});
  for (const Isa isa : system_info().isas) {
    EXPECT_EQ(multiplies_bytes(problem, {.max_isa = isa, .gemm = GemmProvider::builtin}),
              isa == Isa::avx2 || isa == Isa::avx512_vnni || isa == Isa::avx512_bf16 ||
                  isa == Isa::neon_dot)
        << to_string(isa);
  }
  const std::string decode =
      make_plan(int8_problem(DType::bf16, {1, 4, 1, 1, 256, 64}), {}).explain();
  EXPECT_NE(decode.find("int8 products: not used"), std::string::npos) << decode;
}

// bf16 holds these inputs, as it may round them.
TEST(Int8, AnOffsetInKeysAndALargeChannelCostLittle) {
  Problem problem = int8_problem(DType::bf16, {1, 1, 1, 128, 300, 64});
  for (Int key = 0; key < 300; ++key) {
    for (const Int d : {3, 17, 40, 41}) {
      problem.k.set({0, 0, key, d}, problem.k.get({0, 0, key, d}) + 100);
    }
    problem.k.set({0, 0, key, 9}, problem.k.get({0, 0, key, 9}) * 8);
  }
  fill(problem.q.select(3, 9), 0);
  expect_close(problem);
}

// Each small weight is under half of a code's step, and together they are a fifth of the row.
TEST(Int8, ManySmallWeightsKeepTheirShare) {
  Problem problem = int8_problem(DType::bf16, {1, 1, 1, 128, 256, 64},
                                 {.score_mod = ScoreMod::parse("where(kv % 128 == 9, 6.3, 0.0)")});
  fill(problem.v, 1);
  for (const Target& target : cpu_targets()) {
    EXPECT_TRUE(is_all(run(problem, target.execution).out, 1, 0.01)) << target.name;
  }
}

// With large scores the forward call's lse is off by some tenths.
TEST(Int8, TheBackwardPassHasWeightsOfItsOwn) {
  Problem problem = int8_problem(DType::bf16, {1, 1, 1, 128, 256, 64}, {.scale = 4});
  const Loss loss(problem);
  const Tensor expected = differentiate(problem, loss, reference().execution).at("v");
  for (const Target& target : cpu_targets()) {
    EXPECT_LT(relative_error(differentiate(problem, loss, target.execution).at("v"), expected),
              0.01);
  }
}

TEST(Int8, ScalesFollowEachRow) {
  for (const double size : {0x1p-40, 0x1p40}) {
    Problem problem = int8_problem(DType::f32, {1, 1, 1, 128, 256, 64});
    problem.k = random_tensor(DType::f32, problem.k.sizes(), 2, size);
    problem.q = random_tensor(DType::f32, problem.q.sizes(), 3, 1 / size);
    problem.v = random_tensor(DType::f32, problem.v.sizes(), 4, size);
    for (const Tensor& input : {problem.q, problem.k, problem.v}) {
      fill(input.select(2, 7), 0);
    }
    expect_close(problem);
  }
}

TEST(Int8, HiddenKeysChangeNoBit) {
  for (const AttentionOptions& options :
       {AttentionOptions{.mask_mod = MaskMod::parse("kv != 132")},
        AttentionOptions{.score_mod = ScoreMod::parse("where(kv == 132, -inf, score)")}}) {
    const Problem problem = int8_problem(DType::bf16, {1, 1, 1, 128, 384, 64}, options);
    for (const Target& target : cpu_targets()) {
      const auto with = [&](double value) {
        fill(problem.k.select(2, 132), value);
        fill(problem.v.select(2, 132), value);
        return run(problem, target.execution);
      };
      const Outputs expected = with(0);
      EXPECT_TRUE(same_bits(with(kNan), expected)) << target.name;
      EXPECT_TRUE(same_bits(with(1e6), expected)) << target.name;
    }
  }
}

TEST(Int8, ANanReachesWhatSeesIt) {
  for (const Target& target : cpu_targets()) {
    const auto spoilt = [&](Tensor Problem::* input) {
      const Problem problem = int8_problem(DType::bf16, {1, 1, 1, 128, 256, 64});
      (problem.*input).set({0, 0, 70, 3}, kNan);
      return run(problem, target.execution).out;
    };
    EXPECT_TRUE(is_all(spoilt(&Problem::k), kNan));
    const Tensor by_value = spoilt(&Problem::v);
    EXPECT_TRUE(is_all(by_value.select(3, 3), kNan));
    EXPECT_TRUE(is_all(by_value.slice(3, 4, 64), 0, 2));
    const Tensor by_query = spoilt(&Problem::q);
    EXPECT_TRUE(is_all(by_query.select(2, 70), kNan));
    EXPECT_TRUE(is_all(by_query.slice(2, 0, 70), 0, 2));
  }
}

TEST(Int8, BitsDoNotDependOnThreads) {
  for (const Shape& shape : {Shape{1, 2, 1, 200, 420, 64}, Shape{1, 10, 1, 20, 2100, 32}}) {
    const Problem problem =
        int8_problem(DType::bf16, shape, {.mask_mod = MaskMod::parse("q >= kv")});
    for (Target target : cpu_targets()) {
      target.execution.threads = 1;
      const Outputs alone = run(problem, target.execution);
      SerialPool pool(64);
      target.execution.threads = 0;
      target.execution.pool = &pool;
      EXPECT_TRUE(same_bits(run(problem, target.execution), alone)) << target.name;
    }
  }
}

}  // namespace
}  // namespace flexattn::test
