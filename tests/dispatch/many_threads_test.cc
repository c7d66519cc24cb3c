// Calls that are cut up for many threads, and calls that are planned once.

#include "support/allocations.h"
#include "support/errors.h"
#include "support/gradients.h"
#include "support/oracle.h"
#include "support/pools.h"
#include "support/same_bits.h"

namespace flexattn::test {
namespace {

void expect_same_bits_on_many_threads(const auto& work, const auto& oracle) {
  for (const Target& target : cpu_targets()) {
    SCOPED_TRACE(target.name);
    expect_right_on_one_thread_and_on(64, work, oracle, target.execution, 7);
  }
}

TEST(ManyThreads, RowsAndKeysOfOneRequestAreCut) {
  const MaskMod mask = MaskMod::parse("(kv <= q) & ((kv + 7 * h) % 300 < 290)");
  for (const DType dtype : {DType::f32, DType::bf16}) {
    for (const Shape& shape :
         {Shape{1, 7, 1, 13, 2100, 8}, Shape{1, 67, 1, 1, 1900, 8}, Shape{1, 1, 1, 70, 4000, 8}}) {
      const Problem problem(dtype, shape,
                            {.mask_mod = mask,
                             .sinks = random_tensor(DType::f32, {shape.heads}, 1),
                             .q_offset = shape.kv_len - shape.q_len});
      SCOPED_TRACE(problem.describe());
      expect_same_bits_on_many_threads(problem, Oracle(problem));
    }
  }
}

// A zero's sign could otherwise depend on the rows that share a panel.
TEST(ManyThreads, AZeroStatisticIsPositive) {
  for (const Target& target : cpu_targets()) {
    for (const std::int64_t q_len : {1, 70}) {
      const Outputs got =
          run(mean_position(DType::f32, {.q_len = q_len, .kv_len = 1}, {.scale = -1}),
              target.execution);
      EXPECT_TRUE(same_bits(got.max_scores, Tensor::zeros(DType::f32, got.lse.sizes())))
          << target.name;
      EXPECT_TRUE(same_bits(got.lse, Tensor::zeros(DType::f32, got.lse.sizes()))) << target.name;
    }
  }
}

TEST(ManyThreads, BlocksTakeTurnsAtTheirSums) {
  const MaskMod mask = MaskMod::parse("(kv < 9) | (abs(q - kv) < 100 + 90 * h)");
  for (const int broadcast : {0, 1, 2, 3}) {
    Problem problem(DType::bf16, {3, 2, 2, 270, 300, 4},
                    {.mask_mod = mask, .kv_lens = integers({300, 0, 131})});
    problem.k = problem.k.slice(0, 0, broadcast % 2 != 0 ? 1 : 3);
    problem.v = problem.v.slice(0, 0, broadcast / 2 != 0 ? 1 : 3);
    SCOPED_TRACE(problem.describe());
    const Loss loss(problem);
    expect_same_bits_on_many_threads(
        [&](const Execution& execution) { return differentiate(problem, loss, execution); },
        GradientOracle(problem, loss));
  }
}

// What a backward call needs of the forward one.
struct Forward {
  explicit Forward(const Problem& given) : problem(given), outputs(run(given, {})) {
    problem.options.lse = outputs.lse;
  }

  Problem problem;
  Outputs outputs;
  Loss loss{problem};
  Gradients gradients = make_gradients(problem, loss);
};

TEST(ManyThreads, AFaultEndsTheWaitingBlocksToo) {
  Forward forward(Problem(DType::f32, {1, 2, 1, 900, 600, 4}));
  Problem& problem = forward.problem;
  const Captured table(random_tensor(DType::f32, {800}, 1), "short");
  problem.options.score_mod =
      ScoreMod([&](auto score, auto, auto, auto q, auto) { return score + table(q); });
  problem.options.execution.threads = 7;
  EXPECT_TRUE(fails_with(ErrorCode::mod_fault, {"short"}, [&] {
    attention_backward(problem.q, problem.k, problem.v, forward.outputs.out, forward.gradients,
                       problem.options);
  }));
}

TEST(BackwardPlan, RunsWithOtherTablesAndAllocatesNothing) {
  const Shape shape{2, 2, 1, 140, 150, 8};
  const Captured bias(random_tensor(DType::f32, {2, 290}, 1), "bias");
  const ScoreMod mod(
      [&](auto score, auto, auto h, auto q, auto kv) { return score + bias(h, kv - q + 139); });
  const Problem problem(
      DType::bf16, shape,
      {.score_mod = mod, .mask_mod = masks::causal(), .sinks = random_tensor(DType::f32, {2}, 2)});
  const Forward forward(problem);
  const GradientOracle oracle(problem, forward.loss);
  const Tensor values = Tensor::empty(DType::f32, {2, 290});
  values.copy_from(bias.values());
  fill(bias.values(), kNan);
  const Binding binding{bias, values};
  for (const Target& target : cpu_targets()) {
    AttentionOptions options = forward.problem.options;
    options.execution = target.execution;
    const BackwardPlan plan(problem.q, problem.k, problem.v, forward.gradients, options);
    std::vector<std::byte> workspace(plan.workspace_bytes(), std::byte{0xFF});
    const auto call = [&](const Gradients& gradients, std::size_t bytes) {
      plan.run(problem.q, problem.k, problem.v, forward.outputs.out, gradients,
               {.captures = {&binding, 1}, .workspace = {workspace.data(), bytes}});
    };
    call(forward.gradients, workspace.size());
    EXPECT_EQ(count_allocations([&] { call(forward.gradients, workspace.size()); }), 0);
    EXPECT_TRUE(oracle.accepts(take_gradients(forward.gradients))) << target.name;
    EXPECT_TRUE(is_refused({"workspace"}, [&] { call(forward.gradients, workspace.size() - 1); }));
    Gradients other = forward.gradients;
    other.q = Tensor(static_cast<void*>(workspace.data()), DType::bf16, problem.q.sizes());
    EXPECT_TRUE(
        is_refused({"workspace overlaps gradients.q"}, [&] { call(other, workspace.size()); }));
    other = forward.gradients;
    other.captures.clear();
    EXPECT_TRUE(is_refused({"'bias'", "lacks"}, [&] { call(other, workspace.size()); }));
  }
  EXPECT_TRUE(is_refused({"empty"}, [] { BackwardPlan().workspace_bytes(); }));
}

TEST(BackwardPlan, MeasuresHugeRowsWhateverTheWorkspaceHolds) {
  const Problem problem(DType::f32, {1, 1, 1, 20, 30, 8},
                        {.score_mod = ScoreMod::parse("score + 300")});
  const Forward forward(problem);
  const BackwardPlan plan(problem.q, problem.k, problem.v, forward.gradients,
                          forward.problem.options);
  std::vector<float> workspace(plan.workspace_bytes() / 4 + 1, -static_cast<float>(kInf));
  plan.run(problem.q, problem.k, problem.v, forward.outputs.out, forward.gradients,
           {.workspace = std::as_writable_bytes(std::span(workspace))});
  EXPECT_TRUE(GradientOracle(problem, forward.loss).accepts(take_gradients(forward.gradients)));
}

// Planning allocates, so a call that does not was not planned.
TEST(RecentPlans, ServeRepeatedCallsOfFourKinds) {
  const Captured slopes(random_tensor(DType::f32, {2}, 1));
  const ScoreMod mod(
      [&](auto score, auto, auto h, auto q, auto kv) { return score + slopes(h) * (kv - q); });
  const BlockMask blocks = BlockMask::create(masks::causal(), {.q_len = 70, .kv_len = 70});
  const Shape shape{1, 2, 2, 70, 70, 8};
  const Problem same_text(DType::f32, shape, {.mask_mod = masks::causal()});
  const std::vector<Forward> kinds = {
      Forward(Problem(DType::f32, shape, {.mask_mod = masks::causal()})),
      Forward(Problem(DType::f32, shape, {.mask_mod = masks::sliding_window(9)})),
      Forward(Problem(DType::f32, shape, {.score_mod = mod, .block_mask = blocks})),
      Forward(Problem(DType::f32, {1, 2, 2, 70, 71, 8}, {.score_mod = mod}))};
  const auto round = [&] {
    for (const Forward& kind : kinds) {
      const Problem& p = kind.problem;
      AttentionOptions options = p.options;
      options.max_scores = kind.outputs.max_scores;
      attention(p.q, p.k, p.v, kind.outputs.out, options);
      attention_backward(p.q, p.k, p.v, kind.outputs.out, kind.gradients, options);
    }
  };
  for (int warming = 0; warming < 6; ++warming) {
    round();
  }
  EXPECT_EQ(count_allocations(round), 0);
  EXPECT_EQ(count_allocations([&] {
              attention(same_text.q, same_text.k, same_text.v, kinds[0].outputs.out,
                        same_text.options);
            }),
            0);
  for (const Forward& kind : kinds) {
    Problem problem = kind.problem;
    problem.options.lse = {};
    EXPECT_TRUE(Oracle(problem).accepts(kind.outputs));
    EXPECT_TRUE(GradientOracle(problem, kind.loss).accepts(take_gradients(kind.gradients)));
  }
}

TEST(RecentPlans, SeeChangedTablesAndKeepNoneAlive) {
  auto owner = std::make_shared<std::vector<float>>(1, 5);
  const std::weak_ptr<std::vector<float>> watched = owner;
  {
    const Captured limit(Tensor(owner->data(), {1}, {.owner = owner}));
    const MaskMod mask([&](auto, auto, auto, auto kv) { return kv < limit(0); });
    Problem problem = mean_position(DType::f32, {1, 1, 1, 2, 600}, {.mask_mod = mask});
    const Tensor out = Tensor::empty(DType::f32, {1, 1, 2, 16});
    for (const float keys : {5.0F, 501.0F}) {
      owner->front() = keys;
      attention(problem.q, problem.k, problem.v, out, problem.options);
      EXPECT_TRUE(is_all(out, (keys - 1) / 2, 1e-3));
    }
    problem.options = {
        .score_mod = ScoreMod([&](auto score, auto, auto, auto, auto) { return score * limit(0); }),
        .block_mask = BlockMask::create(mask, {.q_len = 2, .kv_len = 600})};
    const Forward forward(problem);
    attention(problem.q, problem.k, problem.v, out, problem.options);
    attention_backward(problem.q, problem.k, problem.v, forward.outputs.out, forward.gradients,
                       forward.problem.options);
  }
  owner = nullptr;
  EXPECT_TRUE(watched.expired());
}

}  // namespace
}  // namespace flexattn::test
