// Plans, and the threads and memory that they run on.

#include <gtest/gtest.h>

#include <algorithm>
#include <cfenv>
#include <thread>

#include "core/check.h"
#include "support/allocations.h"
#include "support/errors.h"
#include "support/oracle.h"
#include "support/pools.h"
#include "support/same_bits.h"

namespace flexattn::test {
namespace {

// Prefill, and few queries over split keys, each with every option in use.
std::vector<Problem> busy_problems(DType dtype) {
  std::vector<Problem> problems;
  for (const auto& [q_len, kv_len] : {std::pair(135, 270), {2, 5003}}) {
    problems.emplace_back(
        dtype, Shape{3, 4, 2, q_len, kv_len, 8},
        AttentionOptions{.score_mod = compose(scores::alibi(4), scores::softcap(20)),
                         .mask_mod = masks::causal(),
                         .sinks = random_tensor(DType::f32, {4}, 1),
                         .q_offsets = integers({kv_len - q_len, 0, kv_len / 2}),
                         .kv_lens = integers({kv_len, 65, kv_len - 9})});
  }
  return problems;
}

// Like on_every_target, without the reference.
void on_busy_problems(const std::function<void(const Problem&, const Execution&)>& test,
                      const std::vector<Target>& chosen = targets()) {
  for (const DType dtype : kDTypes) {
    for (const Problem& problem : busy_problems(dtype)) {
      for (const Target& target : chosen) {
        SCOPED_TRACE(problem.describe() + " on " + target.name);
        test(problem, target.execution);
      }
    }
  }
}

TEST(Dispatch, RunsOnTheTargetThatItIsGiven) {
  const Problem problem(DType::bf16, {.q_len = 70, .kv_len = 70});
  for (const Target& target : targets()) {
    const Plan plan = make_plan(problem, target.execution);
    EXPECT_EQ(plan.backend(), target.execution.backend);
    const std::string name =
        plan.backend() == Backend::cuda ? concat(target.execution.cuda_kernel) : target.name;
    EXPECT_NE(plan.explain().find(name), std::string::npos) << plan.explain();
  }
  EXPECT_EQ(make_plan(problem, reference().execution).backend(), Backend::reference);

  const SystemInfo info = system_info();
  EXPECT_EQ(info.isas.back(), Isa::portable);
  EXPECT_EQ(make_plan(problem, {}).backend(), Backend::cpu);
  EXPECT_TRUE(same_bits(run(problem, {}), run(problem, {.max_isa = info.isas.front()})));
}

TEST(Dispatch, SaysWhyNoGpuTakesACall) {
  const std::vector<BackendInfo> backends = system_info().backends;
  const BackendInfo& cuda = *std::ranges::find(backends, Backend::cuda, &BackendInfo::backend);
  if (cuda.available) {
    GTEST_SKIP() << "there is a GPU";
  }
  ASSERT_FALSE(cuda.detail.empty());
  Problem problem(DType::bf16, {.q_len = 3, .kv_len = 3});
  EXPECT_TRUE(fails_with(ErrorCode::unsupported, {cuda.detail},
                         [&] { run(problem, {.backend = Backend::cuda}); }));
  EXPECT_TRUE(Oracle(problem).accepts(run(problem, {})));
  problem.q = problem.k = problem.v =
      Tensor(problem.q.data(), DType::bf16, problem.q.sizes(), {.device = {DeviceType::cuda}});
  EXPECT_TRUE(fails_with(ErrorCode::unsupported, {cuda.detail}, [&] { make_plan(problem, {}); }));
}

TEST(SameBits, OnAnyThreadsAndPools) {
  on_busy_problems(
      [](const Problem& problem, Execution execution) {
        execution.threads = 1;
        const Outputs alone = run(problem, execution);
        SerialPool serial(64);
        SpawningPool spawning(3);
        const std::vector<std::pair<int, ThreadPool*>> choices = {
            {2, nullptr}, {5, &serial}, {0, &serial}, {0, &spawning}};
        for (const auto& [threads, pool] : choices) {
          execution.threads = threads;
          execution.pool = pool;
          EXPECT_TRUE(same_bits(run(problem, execution), alone)) << threads << " threads";
          if (threads == 5) {
            EXPECT_GT(serial.most_tasks(), 1);
            EXPECT_LE(serial.most_tasks(), 5);
          }
        }
      },
      cpu_targets());
}

// Many threads get pieces of panels, and parts of keys whose slots are not used twice.
TEST(SameBits, OnMoreThreadsThanPanels) {
  const MaskMod mask = MaskMod::parse("(kv <= q) & (q // 37 - kv // 53 < 4) | (kv == 3 * q)");
  for (const DType dtype : kDTypes) {
    const Problem problems[] = {
        Problem(dtype, {.q_len = 203, .kv_len = 700, .qk_dim = 20}, {.mask_mod = mask}),
        Problem(dtype, {.heads = 2, .q_len = 1, .kv_len = 40001, .qk_dim = 3})};
    for (const Problem& problem : problems) {
      const Oracle oracle(problem);
      for (const Target& target : cpu_targets()) {
        SCOPED_TRACE(problem.describe() + " on " + target.name);
        expect_right_on_one_thread_and_on(192, problem, oracle, target.execution);
      }
    }
  }
}

TEST(SameBits, WhateverTheBatchMates) {
  on_busy_problems([](const Problem& problem, const Execution& execution) {
    const Outputs together = run(problem, execution);
    for (std::int64_t b = 0; b < 3; ++b) {
      const auto length = static_cast<std::int64_t>(problem.options.kv_lens.get({b}));
      Problem alone = problem;
      alone.q = problem.q.slice(0, b, b + 1);
      alone.k = problem.k.slice(0, b, b + 1).slice(2, 0, length);
      alone.v = problem.v.slice(0, b, b + 1).slice(2, 0, length);
      alone.options.q_offsets = problem.options.q_offsets.slice(0, b, b + 1);
      alone.options.kv_lens = {};
      EXPECT_TRUE(same_bits(run(alone, execution), together.slice(0, b, b + 1))) << "entry " << b;
    }
  });
}

TEST(SameBits, WhetherOrNotLseIsAskedFor) {
  on_busy_problems([](const Problem& problem, const Execution& execution) {
    const Outputs outputs(problem);
    make_plan(problem, execution).run(problem.q, problem.k, problem.v, outputs.out);
    EXPECT_TRUE(same_bits(outputs.out, run(problem, execution).out));
  });
}

TEST(SameBits, FromConcurrentCallers) {
  for (const Target& target : targets()) {
    for (const Problem& problem : busy_problems(DType::bf16)) {
      const Plan plan = make_plan(problem, target.execution);
      std::vector<std::jthread> callers;
      for (int seed = 0; seed < 4; ++seed) {
        Problem own = problem;
        own.q = random_tensor(DType::bf16, problem.q.sizes(), seed);
        callers.emplace_back([&, own, expected = run(own, target.execution)] {
          EXPECT_TRUE(same_bits(run(plan, own), expected));
          EXPECT_TRUE(same_bits(run(own, target.execution), expected));
        });
      }
    }
  }
}

TEST(Plans, RunOnOtherTensorsWithOtherScalesAndSinks) {
  on_busy_problems([](const Problem& problem, const Execution& execution) {
    const Plan plan = make_plan(problem, execution);
    Problem layer = problem;
    layer.q = random_tensor(problem.q.dtype(), problem.q.sizes(), 9);
    layer.k = guarded_copy(problem.v, problem.v.dtype(), Layout::strided);
    layer.v = guarded_copy(problem.k, problem.k.dtype(), Layout::token_major);
    layer.out_dtype = DType::f32;
    layer.options.scale = -0.2;
    layer.options.sinks = random_tensor(DType::bf16, {4}, 2);
    EXPECT_TRUE(same_bits(run(plan, layer, {.scale = -0.2, .sinks = layer.options.sinks}),
                          run(layer, execution)));
    EXPECT_TRUE(same_bits(run(plan, problem), run(problem, execution)));
  });
}

TEST(Plans, SnapshotLengthsAndOffsetsAndCanBeReplanned) {
  for (const Target& target : targets()) {
    Plan plan;
    for (Problem problem : busy_problems(DType::f16)) {
      const Outputs expected = run(problem, target.execution);
      problem.options.execution = target.execution;
      plan.replan(problem.q, problem.k, problem.v, problem.options);
      fill(problem.options.kv_lens, 1e9);
      fill(problem.options.q_offsets, 0);
      Plan moved = std::move(plan);
      EXPECT_TRUE(same_bits(run(moved, problem), expected));
      plan = std::move(moved);
    }
    const Problem problem(DType::f16, {.q_len = 1, .kv_len = 1});
    EXPECT_TRUE(is_refused({}, [&] { plan.replan(problem.q, problem.k, Tensor()); }));
    EXPECT_TRUE(is_refused({"empty"}, [&] { run(plan, problem); }));
  }
}

TEST(Plans, AndBlockMasksSnapshotATableOfAnySize) {
  constexpr std::int64_t kLength = 4104;  // Its square is past 16 MiB.
  const Tensor visible = sparse_zeros(DType::boolean, {kLength, kLength});
  const Tensor last_row = visible.select(0, kLength - 1);
  const Shape shape{.q_len = 1, .kv_len = kLength};
  const Execution& execution = targets().front().execution;
  last_row.set({10}, 1);
  Problem problem = mean_position(DType::f32, shape,
                                  {.mask_mod = masks::dense(visible), .q_offset = kLength - 1});
  const Plan plan = make_plan(problem, execution);
  const BlockMask mask =
      BlockMask::create(problem.options.mask_mod, {.q_len = kLength, .kv_len = kLength});
  last_row.set({20}, 1);
  EXPECT_EQ(run(problem, execution).out.get({0, 0, 0, 0}), 15);
  EXPECT_EQ(run(plan, problem).out.get({0, 0, 0, 0}), 10);
  problem.options = {.block_mask = mask, .q_offset = kLength - 1};
  EXPECT_EQ(run(problem, execution).out.get({0, 0, 0, 0}), 10);
}

TEST(Memory, ACallWithABareModTouchesOnlyTheEntriesThatItNeeds) {
  // Every row but the first is an inaccessible page, so a copy of the table would crash.
  const Tensor row = guarded_copy(Tensor::zeros(DType::boolean, {256}), DType::boolean);
  row.set({10}, 1);
  const Tensor visible(row.data(), DType::boolean, {8, 256});
  const Problem problem =
      mean_position(DType::f32, {.q_len = 1, .kv_len = 256}, {.mask_mod = masks::dense(visible)});
  for (const Target& target : cpu_targets()) {
    const Tensor out = Tensor::empty(DType::f32, {1, 1, 1, problem.v.size(3)});
    attention(problem.q, problem.k, problem.v, out,
              {.mask_mod = problem.options.mask_mod, .execution = target.execution});
    EXPECT_EQ(out.get({0, 0, 0, 0}), 10);
  }
}

TEST(Memory, TheCounterSeesAllocations) {
  EXPECT_GE(count_allocations([] { Tensor::empty(DType::f32, {1}); }), 2);
  EXPECT_EQ(count_allocations([] {}), 0);
}

TEST(Memory, ARunWithAWorkspaceAllocatesNothingAndIgnoresItsContent) {
  on_busy_problems(
      [](Problem problem, Execution execution) {
        problem.k = guarded_copy(problem.k, problem.k.dtype(), Layout::transposed);
        const Outputs expected = run(problem, execution);
        const Captured slopes = problem.options.score_mod.captures().at(0);
        const std::vector<Binding> bindings = {
            {slopes, slopes.values().to(slopes.values().dtype())}};
        SerialPool serial(3);
        for (ThreadPool* pool : std::vector<ThreadPool*>{nullptr, &serial}) {
          execution.pool = pool;
          const Plan plan = make_plan(problem, execution);
          // One ends at a guard page. The other is as badly aligned as can be.
          const std::size_t bytes = plan.workspace_bytes();
          const Tensor memory = poisoned(DType::u8, {static_cast<std::int64_t>(bytes) + 2},
                                         pool != nullptr ? Layout::after_guard : Layout::row_major);
          const std::span all(static_cast<std::byte*>(memory.mutable_data()), bytes + 2);
          const Outputs got(problem);
          const RunOptions options = {.lse = got.lse,
                                      .max_scores = got.max_scores,
                                      .captures = bindings,
                                      .workspace = all.subspan(pool != nullptr ? 1 : 2, bytes)};
          const auto allocations = count_allocations(
              [&] { plan.run(problem.q, problem.k, problem.v, got.out, options); });
          if (never_allocates(execution)) {
            EXPECT_EQ(allocations, 0);
          }
          EXPECT_TRUE(same_bits(got, expected));
          EXPECT_EQ(all.front(), std::byte{0xFF});
          EXPECT_TRUE(pool == nullptr || all.back() == std::byte{0xFF});
        }
      },
      cpu_targets());
}

TEST(Memory, TheWorkspaceGrowsAtMostWithTheLength) {
  for (const Target& target : targets()) {
    const auto bytes = [&](std::int64_t length) {
      const Tensor tokens = Tensor::zeros(DType::bf16, {64}).expand({1, 1, length, 64});
      return Plan(tokens, tokens, tokens,
                  {.mask_mod = masks::causal(), .execution = target.execution})
          .workspace_bytes();
    };
    EXPECT_LE(bytes(93600), 11 * bytes(9360));
  }
}

TEST(Threads, IgnoreTheCallersRoundingMode) {
  const Problem problem(DType::f32, {1, 4, 4, 130, 130}, {.scale = 0.25});
  const Execution one{.threads = 1};
  const Plan plan = make_plan(problem, one);
  const Outputs expected = run(plan, problem);
  std::fesetround(FE_TOWARDZERO);
  const Outputs outputs = run(plan, problem);
  const int afterwards = std::fegetround();
  std::fesetround(FE_TONEAREST);
  EXPECT_TRUE(same_bits(outputs, expected));
  EXPECT_EQ(afterwards, FE_TOWARDZERO);
}

}  // namespace
}  // namespace flexattn::test
