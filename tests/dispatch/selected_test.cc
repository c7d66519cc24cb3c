// Queries that choose their blocks of keys. The differential test draws selections too.

#include "core/check.h"
#include "core/math.h"
#include "dispatch/cached.h"
#include "support/allocations.h"
#include "support/errors.h"
#include "support/gradients.h"
#include "support/oracle.h"
#include "support/pools.h"
#include "support/random_problem.h"
#include "support/same_bits.h"

namespace flexattn::test {
namespace {

using Int = std::int64_t;

Problem selecting(DType dtype, const Shape& shape, Int heads, Int count, Int block,
                  AttentionOptions options = {}) {
  Random random(heads + count + block);
  options.selected_block = block;
  options.selected =
      tabulate(DType::i32, {shape.batch, heads, shape.q_len, count},
               [&](const Dims&) { return random.between(-1, ceil_div(shape.kv_len, block) - 1); });
  return {dtype, shape, options};
}

AttentionOptions causal(const Shape& shape) {
  return {.score_mod = ScoreMod::parse("score + (kv % 7 - q % 5 + h) / 4"),
          .mask_mod = MaskMod::parse("q >= kv"),
          .q_offset = shape.kv_len - shape.q_len};
}

struct Sample {
  Shape shape;
  Int heads;
  Int count;
  Int block;
  const char* says;
};

const Sample kSamples[] = {{{1, 2, 2, 230, 300, 8}, 2, 3, 32, " by block, 0 as a mask"},
                           {{2, 2, 1, 70, 420, 5, 20}, 1, 2, 130, " by block, 0 as a mask"},
                           {{1, 13, 1, 66, 600, 8}, 1, 9, 7, " 0 by block, 0 as a mask"},
                           {{1, 40, 1, 1, 3000, 8}, 1, 2500, 1, " 0 by block, 0 as a mask"},
                           {{2, 4, 2, 3, 1500, 8}, 4, 40, 32, " 0 by block, 0 as a mask"},
                           {{1, 4, 2, 70, 280, 8}, 4, 50, 2, " 0 items by token, 0 by block"},
                           {{1, 4, 2, 70, 280, 8}, 2, 3, 100, " 0 items by token, 0 by block"},
                           {{1, 2, 2, 70, 900, 64}, 2, 9, 1, " 0 by block, 0 as a mask"},
                           {{1, 2, 2, 70, 900, 64}, 2, 60, 1, " 0 items by token, 0 by block"}};

// Each output is the mean position of the keys that its query sees.
TEST(Selected, RepeatsCountOnceAndMinusOneIsNone) {
  const std::vector<std::int16_t> entries = {2, 0, 2, -1, -1, -1, -1, -1, 3, 3, 3, 3};
  const Problem problem =
      mean_position(DType::f32, {.q_len = 3, .kv_len = 14},
                    {.selected = Tensor(entries).view({1, 1, 3, 4}), .selected_block = 4});
  for (const Target& target : with_reference(cpu_targets())) {
    const Outputs got = run(problem, target.execution);
    EXPECT_TRUE(is_all(got.out.select(2, 0), 5.5, 1e-5));
    EXPECT_TRUE(is_all(got.out.select(2, 1), 0));
    EXPECT_TRUE(is_all(got.lse.select(2, 1), -kInf));
    EXPECT_TRUE(is_all(got.out.select(2, 2), 12.5, 1e-5));
  }
}

TEST(Selected, EachWayMatchesTheReferenceOnAnyThreads) {
  Int round = 0;
  for (const auto& [shape, heads, count, block, says] : kSamples) {
    Problem problem = selecting(kDTypes[round++ % 2], shape, heads, count, block, causal(shape));
    problem.options.sinks = random_tensor(DType::f32, {shape.heads}, 1);
    const Oracle oracle(problem);
    for (Target target : cpu_targets()) {
      SCOPED_TRACE(concat(problem.describe(), " on ", target.name));
      target.execution.threads = 1;
      EXPECT_NE(make_plan(problem, target.execution).explain().find(says), std::string::npos);
      expect_right_on_one_thread_and_on(64, problem, oracle, target.execution);
    }
  }
}

TEST(Selected, GradientsMatchTheReferenceOnAnyThreads) {
  Int round = 0;
  for (const Sample& sample :
       {kSamples[0], kSamples[1], kSamples[4], Sample{{1, 1, 1, 1100, 140, 4}, 1, 2, 3, ""}}) {
    const auto& [shape, heads, count, block, says] = sample;
    Problem problem = selecting(kDTypes[round++ % 2], shape, heads, count, block, causal(shape));
    problem.options.q_offset = 100;
    const Loss loss(problem);
    const GradientOracle oracle(problem, loss);
    for (Target target : cpu_targets()) {
      SCOPED_TRACE(concat(problem.describe(), " on ", target.name));
      target.execution.threads = 1;
      const NamedGradients alone = differentiate(problem, loss, target.execution);
      EXPECT_TRUE(oracle.accepts(alone));
      target.execution.threads = 7;
      EXPECT_TRUE(same_bits(differentiate(problem, loss, target.execution), alone));
    }
  }
}

TEST(Selected, ARequestMaySelectNothing) {
  SerialPool pool(8);
  for (const Shape& shape : {Shape{2, 2, 1, 70, 50, 4}, Shape{2, 64, 1, 4, 50, 4}}) {
    for (const Int count : {0, 2}) {
      const Problem problem = selecting(DType::f32, shape, 1, count, 16);
      fill(problem.options.selected.select(0, 1), -1);
      const Loss loss(problem);
      for (const Execution& execution : {Execution{.threads = 1}, Execution{.pool = &pool}}) {
        EXPECT_TRUE(Oracle(problem).accepts(run(problem, execution)));
        EXPECT_TRUE(GradientOracle(problem, loss).accepts(differentiate(problem, loss, execution)));
      }
    }
  }
}

TEST(Selected, KeysThatAQueryLeavesOutChangeNoBit) {
  for (const auto& [shape, heads, count, block, says] : kSamples) {
    const Problem problem = selecting(DType::bf16, shape, heads, count, block);
    fill(problem.options.selected.select(2, 0), 1);
    fill(problem.options.selected.select(2, shape.q_len - 1).select(2, 0), shape.q_len > 1 ? 0 : 1);
    for (const Target& target : cpu_targets()) {
      const auto with = [&](double value) {
        fill(problem.k.select(2, 0), value);
        fill(problem.v.select(2, 0), value);
        return run(problem, target.execution).slice(2, 0, 1);
      };
      const Outputs expected = with(0);
      EXPECT_TRUE(same_bits(with(kNan), expected)) << problem.describe() << " on " << target.name;
    }
  }
}

TEST(Selected, ReadsQuantizedPagesWithOffsets) {
  for (const auto& [q_len, block] : {std::pair<Int, Int>{2, 16}, {80, 16}, {2, 1}}) {
    const Shape shape{1, 2, 1, q_len, 300, 32};
    Problem problem = selecting(DType::f32, shape, 1, 64 / block, block, causal(shape));
    problem.options.selected = as_ragged(problem.options.selected);
    fill(problem.k.select(3, 5), 50);
    for (const DType stored : {DType::f32, DType::i8, DType::q4_0}) {
      const Tensor expected = run_cached(problem, stored, reference().execution);
      for (const Target& target : cpu_targets()) {
        EXPECT_TRUE(compare("out", run_cached(problem, stored, target.execution), expected,
                            [](Int /*element*/) { return 1e-4; }));
      }
    }
  }
}

TEST(Selected, EachRunOfAPlanHasItsOwnAndAllocatesNothing) {
  for (const auto& [shape, heads, count, block, says] : {kSamples[0], kSamples[2]}) {
    Problem problem = selecting(DType::bf16, shape, heads, count, block);
    const Tensor selected = problem.options.selected;
    const Oracle oracle(problem);
    problem.options.selected = Tensor::zeros(DType::i64, selected.sizes());
    const Plan plan = make_plan(problem, {.gemm = GemmProvider::builtin});
    EXPECT_TRUE(oracle.accepts(run(plan, problem, {.selected = selected})));
    std::vector<std::byte> workspace(plan.workspace_bytes());
    const Outputs outputs(problem);
    const RunOptions options{.workspace = workspace, .selected = selected};
    EXPECT_EQ(
        count_allocations([&] { plan.run(problem.q, problem.k, problem.v, outputs.out, options); }),
        0);
    EXPECT_TRUE(is_refused({"selected must have sizes"},
                           [&] { run(plan, problem, {.selected = selected.slice(3, 0, 1)}); }));
  }
}

TEST(Selected, MemoryGrowsWithWhatIsSelected) {
  const auto bytes = [](Int keys) {
    const Tensor q = Tensor::zeros(DType::bf16, {1, 1, 500, 8});
    const Tensor k = q.slice(2, 0, 1).expand({1, 1, keys, 8});
    return Plan(q, k, k,
                {.selected = Tensor::zeros(DType::i32, {1, 1, 500, 4}), .selected_block = 16})
        .workspace_bytes();
  };
  EXPECT_EQ(bytes(1 << 30), bytes(1 << 20));
}

TEST(Selected, BadOnesAreRefusedBeforeAnyWrite) {
  const Problem good = selecting(DType::f32, {2, 4, 2, 3, 50, 8}, 2, 2, 16);
  const auto refused = [&](const std::vector<std::string>& words, const auto& spoil) {
    for (const Backend backend : {Backend::cpu, Backend::reference}) {
      AttentionOptions options = good.options;
      options.selected = options.selected.to(DType::i64);
      options.execution.backend = backend;
      spoil(options);
      const Outputs outputs(good);
      EXPECT_TRUE(
          is_refused(words, [&] { attention(good.q, good.k, good.v, outputs.out, options); }));
      EXPECT_TRUE(outputs.untouched());
    }
  };
  refused({"selected[1, 1, 2, 1] is 4", "50 keys"},
          [](auto& with) { with.selected.set({1, 1, 2, 1}, 4); });
  refused({"is -2"}, [](auto& with) { with.selected.set({0, 0, 0, 0}, -2); });
  refused({"is 4294967296"}, [](auto& with) { with.selected.set({0, 0, 0, 0}, 0x1p32); });
  refused({"integers"}, [](auto& with) { with.selected = with.selected.to(DType::f32); });
  refused({"3 heads"}, [](auto& with) { with.selected = Tensor::zeros(DType::i32, {2, 3, 3, 2}); });
  refused({"sizes"}, [](auto& with) { with.selected = with.selected.slice(2, 0, 2); });
  refused({"selected_block"}, [](auto& with) { with.selected_block = 0; });
  refused({"selected_block"}, [](auto& with) { with.selected = {}; });
  const Problem plain(DType::f32, {2, 4, 2, 3, 50, 8});
  EXPECT_TRUE(is_refused({"without one"}, [&] {
    run(make_plan(plain, {}), plain, {.selected = good.options.selected});
  }));
}

}  // namespace
}  // namespace flexattn::test
