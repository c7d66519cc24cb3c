// Devices, streams, memory and the compile cache, through the public API and a fake driver. The
// kernels are really compiled, but do not run.

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>

#include "core/check.h"
#include "cuda/compiler.h"
#include "cuda/fake_driver.h"
#include "cuda/on_gpu.h"
#include "cuda/staging.h"
#include "dispatch/dispatcher.h"
#include "plan/dense.h"
#include "plan/ragged.h"
#include "plan/status.h"
#include "support/errors.h"
#include "support/oracle.h"
#include "support/ready_made.h"
#include "support/small_stack.h"
#include "templates/cuda/launch.cuh"

namespace flexattn::test {
namespace {

// One structure serves most tests, since each takes seconds to compile. `n` changes all the rest.
Problem busy(std::int64_t q_len = 300, std::int64_t kv_len = 300, std::int64_t n = 1) {
  const std::int64_t length = std::max<std::int64_t>({q_len, kv_len, 1});
  const Tensor ids = tabulate(DType::i32, {length}, [&](const Dims& i) { return i[0] / (70 * n); });
  const MaskMod mask = masks::document(ids) & masks::window(100 * n, 90 * n);
  return {DType::bf16,
          {2, 4, 2, q_len, kv_len, 64},
          {.score_mod = compose(scores::alibi(random_tensor(DType::f32, {4}, n)),
                                scores::softcap(30.0 + static_cast<double>(n))),
           .block_mask = BlockMask::create(mask, {.q_len = q_len, .kv_len = kv_len}),
           .scale = 0.1 * static_cast<double>(n),
           .sinks = random_tensor(DType::f32, {4}, n)}};
}

// Its keys are split, so it needs a workspace.
Problem decode() { return busy(1, 5000, 100); }

class Devices : public testing::Test {
 protected:
  void SetUp() override { driver_.current = 0; }
  void TearDown() override {
    EXPECT_EQ(driver_.misuses, std::vector<std::string>());
    driver_.allocations_left = -1;
    driver_.capturing = false;
    driver_.pinned = nullptr;
    driver_.kernel = nullptr;
  }

  // What `work` asks of the driver. The caller's GPU must be current afterwards.
  std::vector<DriverCall> calls_of(const std::function<void()>& work) {
    const int before = driver_.current;
    driver_.calls.clear();
    work();
    EXPECT_EQ(driver_.current, before);
    return driver_.calls;
  }

  static std::int64_t count(const std::vector<DriverCall>& calls, const std::string& name) {
    return std::ranges::count(calls, name, &DriverCall::name);
  }

  static void expect_on(int device, const std::vector<DriverCall>& calls) {
    for (const DriverCall& call : calls) {
      EXPECT_EQ(call.device, device) << call.name;
    }
  }

  FakeDriver& driver_ = fake_driver();
};

TEST_F(Devices, AreListed) {
  const std::vector<BackendInfo> backends = system_info().backends;
  const BackendInfo& cuda = *std::ranges::find(backends, Backend::cuda, &BackendInfo::backend);
  EXPECT_TRUE(cuda.available);
  EXPECT_NE(cuda.detail.find("cuda:1 Fake 1 (sm_90"), std::string::npos) << cuda.detail;
  EXPECT_TRUE(calls_of([] { run(busy(), {}); }).empty()) << "a host call went to the GPU";
}

TEST_F(Devices, EverythingHappensOnTheTensorsGpu) {
  for (const int current : {0, -1}) {
    for (const auto& [q_len, kv_len] : {std::pair(300, 300), {1, 5000}, {0, 300}, {300, 0}}) {
      SCOPED_TRACE(concat(q_len, " x ", kv_len, " while ", current, " is current"));
      driver_.current = current;
      GpuCall call(q_len == 1 ? decode() : busy(q_len, kv_len), {}, 1);
      call.options.status = to_gpu(integers({7}), 1);
      const std::vector<DriverCall> calls = calls_of([&] { call.call(); });
      expect_on(1, calls);
      EXPECT_EQ(count(calls, "launch") > 0, q_len > 0);
      EXPECT_GT(count(calls, "allocate"), 0);
      EXPECT_EQ(*call.options.status.data_as<std::int32_t>(), 0);
    }
  }
}

TEST_F(Devices, NoIndexMeansTheCurrentGpu) {
  GpuCall call(busy(), {}, 1);
  for (Tensor* tensor : {&call.q, &call.options.lse}) {
    *tensor = Tensor(tensor->mutable_data(), tensor->dtype(), tensor->sizes(),
                     {.device = {DeviceType::cuda}, .owner = tensor->owner()});
  }
  EXPECT_TRUE(is_refused({"k is on cuda:1", "q is on cuda:0"}, [&] { call.call(); }));
  driver_.current = 1;
  const Plan plan = call.plan();
  EXPECT_NE(plan.explain().find("on cuda:1"), std::string::npos) << plan.explain();
  expect_on(1, calls_of([&] { call.run(plan); }));
  driver_.current = 0;
  EXPECT_TRUE(is_refused({"cuda:0", "cuda:1"}, [&] { call.run(plan); }));
}

TEST_F(Devices, TensorsOnDifferentOnesAreNamed) {
  const Problem problem = busy();
  const GpuCall other(problem, {}, 0);
  const std::vector<std::pair<std::string, std::function<void(GpuCall&)>>> mistakes = {
      {"v is on cuda:0", [&](GpuCall& c) { c.v = other.v; }},
      {"out is on cuda:0", [&](GpuCall& c) { c.out = other.out; }},
      {"lse is on cpu", [&](GpuCall& c) { c.options.lse = c.host.lse; }},
      {"sinks is on cpu", [&](GpuCall& c) { c.options.sinks = problem.options.sinks; }},
      {"status is on cpu", [&](GpuCall& c) { c.options.status = integers({0}); }},
      {"slopes is on cuda:0", [&](GpuCall& c) { c.options.score_mod = other.options.score_mod; }}};
  for (const auto& [words, spoil] : mistakes) {
    GpuCall call(problem, {}, 1);
    spoil(call);
    driver_.calls.clear();
    EXPECT_TRUE(is_refused({words, "q is on cuda:1"}, [&] { call.call(); }));
    EXPECT_EQ(count(driver_.calls, "launch"), 0);
    EXPECT_EQ(driver_.current, 0);
  }
  const Tensor nowhere(other.q.data(), DType::bf16, other.q.sizes(),
                       {.device = {DeviceType::cuda, 2}});
  EXPECT_TRUE(is_refused({"cuda:2", "2 GPUs"}, [&] { Plan(nowhere, nowhere, nowhere); }));
  EXPECT_TRUE(fails_with(ErrorCode::unsupported, {"not on the host"}, [&] {
    Plan(other.q, other.k, other.v, {.execution = {.backend = Backend::cpu}});
  }));
}

TEST_F(Devices, EachAllocationMayFailAndTheNextCallWorks) {
  const std::vector<std::function<void(const Problem&, const GpuCall&)>> forms = {
      [](const Problem& /*problem*/, const GpuCall& call) { call.call(); },
      [](const Problem& problem, const GpuCall& call) {
        AttentionOptions options = problem.options;
        options.execution.backend = Backend::cuda;
        attention(problem.q, problem.k, problem.v, call.host.out, options);
      }};
  for (const auto& form : forms) {
    std::int64_t allowed = 0;
    for (bool failed = true; failed; ++allowed) {
      const Problem problem = decode();
      const GpuCall call(problem, {}, 1);
      driver_.allocations_left = allowed;
      const testing::AssertionResult result =
          fails_with(ErrorCode::out_of_memory, {"cuda:", "bytes"}, [&] { form(problem, call); });
      failed = static_cast<bool>(result);
      EXPECT_TRUE(failed || result.message() == std::string("nothing was thrown"))
          << result.message();
      EXPECT_EQ(driver_.current, 0);
      driver_.allocations_left = -1;
      EXPECT_GT(count(calls_of([&] { form(problem, call); }), "launch"), 0);
      const std::size_t held = driver_.allocations.size();
      form(problem, call);
      EXPECT_EQ(driver_.allocations.size(), held);
    }
    EXPECT_GT(allowed, 1);
  }
}

TEST_F(Devices, RunsStayOnTheCallersStreamAndDoNotWait) {
  int first = 0;
  int second = 0;
  GpuCall call(decode(), {.stream = &first}, 1);
  call.options.status = to_gpu(integers({0}), 1);
  const Plan plan = call.plan();
  for (void* const stream : {&first, &second}) {
    const std::vector<DriverCall> calls = calls_of(
        [&] { call.run(plan, stream == &first ? RunOptions() : RunOptions{.stream = stream}); });
    EXPECT_GT(count(calls, "launch"), 0);
    EXPECT_EQ(count(calls, "wait"), 0);
    for (const DriverCall& made : calls) {
      EXPECT_TRUE(made.has_stream && made.stream == stream) << made.name;
    }
  }
}

TEST_F(Devices, ARunWithAWorkspaceNeitherAllocatesNorCopies) {
  const GpuCall call(decode(), {}, 1);
  const Plan plan = call.plan();
  const std::size_t bytes = plan.workspace_bytes();
  ASSERT_GT(bytes, 0U);
  const cuda::Buffer memory = cuda::Buffer::lasting(1, bytes + 1);
  driver_.capturing = true;
  const std::vector<DriverCall> calls =
      calls_of([&] { call.run(plan, {.workspace = {memory.data() + 1, bytes}}); });
  EXPECT_EQ(count(calls, "allocate") + count(calls, "upload"), 0);
  EXPECT_TRUE(is_refused({concat(bytes)},
                         [&] { call.run(plan, {.workspace = {memory.data(), bytes - 1}}); }));
}

TEST_F(Devices, HostScoreTablesAreUploadedByEachRun) {
  const Problem problem = busy();
  GpuCall call(problem, {}, 1);
  call.options.score_mod = problem.options.score_mod;
  const Plan plan = call.plan();
  for (int round = 0; round < 2; ++round) {
    EXPECT_EQ(count(calls_of([&] { call.run(plan); }), "upload"), 1);
  }
  driver_.capturing = true;
  EXPECT_TRUE(fails_with(ErrorCode::unsupported, {"graph"}, [&] { call.run(plan); }));
}

TEST_F(Devices, APinnedHostTableIsNotReadAfterTheRunReturns) {
  const Problem problem = busy();
  GpuCall call(problem, {}, 1);
  call.options.score_mod = problem.options.score_mod;
  const Plan plan = call.plan();
  driver_.pinned = problem.options.score_mod.captures()[0].values().data();
  EXPECT_EQ(count(calls_of([&] { call.run(plan); }), "upload"), 1);
  EXPECT_EQ(driver_.late_reads, 0);
}

TEST_F(Devices, ACallReadsItsMaskModsTablesWhereTheyLieOnTheGpu) {
  GpuCall call(Problem(DType::bf16, {.q_len = 1, .kv_len = 300}), {}, 1);
  const Captured seen(to_gpu(Tensor::zeros(DType::boolean, {300, 300}), 1), "seen");
  call.options.mask_mod = MaskMod::parse("seen[q, kv]", {seen});
  call.call();
  const std::vector<DriverCall> calls = calls_of([&] { call.call(); });
  EXPECT_GT(count(calls, "launch"), 0);
  EXPECT_EQ(count(calls, "upload") + count(calls, "wait"), 0);
  EXPECT_TRUE(fails_with(ErrorCode::unsupported, {"'seen'", "host"}, [&] { call.plan(); }));
}

TEST_F(Devices, ABlockMaskIsUploadedOncePerGpuAndFreedWithIt) {
  Problem problem = busy();
  for (const int device : {0, 1}) {
    const GpuCall call(problem, {}, device);
    EXPECT_GT(count(calls_of([&] { call.plan(); }), "upload"), 0);
    EXPECT_EQ(count(calls_of([&] { call.plan(); }), "upload"), 0);
  }
  // Its runs and its table, on each GPU.
  EXPECT_EQ(count(calls_of([&] { problem.options = {}; }), "free"), 4);
}

TEST_F(Devices, FewRowsGetTheDecodeKernel) {
  const std::string text = GpuCall(decode(), {}, 1).plan().explain();
  EXPECT_NE(text.find("kernels: decode"), std::string::npos) << text;
  EXPECT_EQ(text.find("kernels: hopper"), std::string::npos) << text;
}

TEST_F(Devices, AStatusIsExplained) {
  const Plan plan = GpuCall(busy(), {}, 1).plan();
  const auto explains = [&](std::int32_t status, const std::vector<std::string>& words) {
    return fails_with(ErrorCode::mod_fault, words, [&] { plan.check_status(status); });
  };
  EXPECT_NO_THROW(plan.check_status(0));
  EXPECT_TRUE(explains(5, {"score mod", "zero"}));
  EXPECT_TRUE(explains(9, {"score mod", "'slopes'", "[4]"}));
  EXPECT_TRUE(explains(10, {"mask mod", "[300]"}));
  EXPECT_TRUE(is_refused({"13"}, [&] { plan.check_status(13); }));
}

TEST_F(Devices, AFaultWithoutAStatusFailsOneLaterCallOnItsGpu) {
  cuda::kernel::Launch launch = {};
  driver_.kernel = [&](const void* first) {
    launch = *static_cast<const decltype(launch)*>(first);
  };
  const Problem problem(
      DType::bf16, {.q_len = 100, .kv_len = 100},
      {.score_mod = ScoreMod::parse("score + bias[kv]",
                                    {Captured(Tensor::zeros(DType::f32, {99}), "bias")})});
  const GpuCall next(busy(), {}, 1);
  for (const bool captured : {false, true}) {
    {
      const GpuCall call(problem, {}, 1);
      const Plan plan = call.plan();
      driver_.capturing = captured;
      EXPECT_EQ(count(calls_of([&] { call.run(plan); }), "wait"), 0);
      driver_.capturing = false;
    }
    ASSERT_NE(launch.late_fault, nullptr);
    const auto report = [word = launch.late_fault, ticket = std::uint64_t{launch.ticket}] {
      *word = ticket << 32 | plan::table_status(plan::ModKind::score, 0);
    };
    const auto next_fails = [&] {
      return fails_with(ErrorCode::mod_fault, {"earlier call on cuda:1", "'bias'", "[99]"},
                        [&] { next.call(); });
    };
    report();
    EXPECT_NO_THROW(GpuCall(busy(), {}, 0).call());
    driver_.calls.clear();
    EXPECT_TRUE(next_fails());
    EXPECT_EQ(count(driver_.calls, "launch"), 0);
    EXPECT_NO_THROW(next.call());
    // Again from the same run, which is news only if a graph has replayed it.
    report();
    EXPECT_EQ(static_cast<bool>(next_fails()), captured);
  }
}

TEST_F(Devices, AForkedChildIsToldWhyItHasNone) {
  const GpuCall call(busy(), {}, 1);
  Plan plan = call.plan();
  const pid_t child = fork();
  if (child == 0) {
    driver_.calls.clear();
    const auto names_the_fork = [](const std::function<void()>& work) -> bool {
      return static_cast<bool>(fails_with(ErrorCode::unsupported, {"forked", "spawn"}, work));
    };
    const bool told =
        names_the_fork([&] { call.run(plan); }) && names_the_fork([&] { call.call(); });
    plan = {};
    _exit(told && driver_.calls.empty() ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  EXPECT_NO_THROW(call.run(plan));
}

TEST_F(Devices, WithoutMemoryPoolsOnlyACaptureNeedsAWorkspace) {
  const GpuCall call(decode(), {}, 0);
  const Plan plan = call.plan();
  const std::vector<DriverCall> calls = calls_of([&] { call.run(plan); });
  EXPECT_GT(count(calls, "launch"), 0);
  EXPECT_EQ(count(calls, "allocate"), count(calls, "free"));
  const cuda::Buffer memory = cuda::Buffer::lasting(0, plan.workspace_bytes());
  driver_.capturing = true;
  EXPECT_TRUE(fails_with(ErrorCode::unsupported, {"pools", "workspace"}, [&] { call.run(plan); }));
  EXPECT_NO_THROW(call.run(plan, {.workspace = {memory.data(), memory.size()}}));
}

TEST_F(Devices, NothingFromBeforeAResetIsUsedOrFreed) {
  const Problem problem = busy();
  const GpuCall call(problem, {}, 1);
  Plan plan;
  const std::vector<DriverCall> first = calls_of([&] { plan = call.plan(); });
  cuda::Buffer memory = cuda::Buffer::lasting(1, 1);
  ++driver_.resets[1];
  EXPECT_TRUE(is_refused({"cuda:1 was reset"}, [&] { call.run(plan); }));
  EXPECT_EQ(count(calls_of([&] { memory = {}; }), "free"), 0);
  const std::vector<DriverCall> second = calls_of([&] { plan = call.plan(); });
  EXPECT_EQ(count(second, "load"), 1);
  EXPECT_EQ(count(second, "upload"), count(first, "upload"));
  EXPECT_GT(count(calls_of([&] { call.run(plan); }), "launch"), 0);
}

TEST_F(Devices, TheBackwardPassNeedsNoPoolsAndOutlivesAReset) {
  const Problem problem(DType::bf16, {.q_len = 70, .kv_len = 70, .qk_dim = 8}, {.dropout = 0.5});
  const GpuCall call(problem, {}, 0);
  const Gradients gradients = {.out = to_gpu(problem.q), .k = to_gpu(problem.k)};
  AttentionOptions options = call.options;
  options.max_scores = {};
  const auto backward = [&] {
    attention_backward(call.q, call.k, call.v, call.out, gradients, options);
  };
  const std::vector<DriverCall> first = calls_of(backward);
  const std::vector<DriverCall> second = calls_of(backward);
  EXPECT_EQ(count(second, "allocate"), count(second, "free"));
  EXPECT_EQ(count(second, "upload") + count(second, "load"), 0);
  ++driver_.resets[0];
  const std::vector<DriverCall> third = calls_of(backward);
  for (const char* name : {"load", "upload", "launch"}) {
    EXPECT_GT(count(first, name), 0) << name;
    EXPECT_EQ(count(third, name), count(first, name)) << name;
  }
  driver_.capturing = true;
  EXPECT_TRUE(fails_with(ErrorCode::unsupported, {"pools"}, backward));
}

TEST_F(Devices, DroppingAKernelDoesNothingThatWouldEndACapture) {
  auto program = std::make_unique<cuda::Program>(std::vector<std::string>{"f"}, "\177ELF", "");
  program->function(1, 0);
  const std::vector<DriverCall> calls = calls_of([&] { program.reset(); });
  EXPECT_EQ(count(calls, "wait for all"), 0);
  ASSERT_GE(calls.size(), 2U);
  EXPECT_EQ(calls[calls.size() - 2].name, "free") << "nothing waited for its queued work";
  EXPECT_EQ(calls.back().name, "unload");
}

TEST_F(Devices, AThreadWithASmallStackCanCompile) {
  std::string sum = "*x";
  for (int term = 0; term < 500; ++term) {
    sum = concat("(", sum, " * *x + 1)");
  }
  const std::string text = concat("extern \"C\" __global__ void f(float* x) { *x = ", sum, "; }");
  on_a_small_stack([&] { EXPECT_NO_THROW(cuda::compile({text, "sm_80", {"f"}})); });
}

TEST_F(Devices, NewLengthsValuesAndConstantsCompileNothing) {
  GpuCall(busy(), {}, 0).call();
  const std::int64_t before = cuda::compilations();
  ASSERT_GT(before, 0);
  GpuCall(busy(301, 777, 2), {}, 0).call();
  GpuCall(busy(2046, 2046, 3), {}, 1).call();
  GpuCall(busy(4096, 4096, 4), {}, 1).call();
  EXPECT_EQ(cuda::compilations(), before);
}

// The fake GPU's memory is the host's, so the reference can stand in for the kernels.
void stage(const plan::Problem& problem, const plan::Sizes& sizes, const Tensor& q,
           const KeyValues& kv, const Outputs& outputs, const Tensor& sinks) {
  plan::Problem staged;
  cuda::stage_problem(problem, 1, staged);
  const auto kernels = dispatch::choose_backend(problem, Backend::reference).make_executor();
  kernels->prepare(staged, {});
  const cuda::DeviceGuard guard(1);
  cuda::run_staged(
      problem, staged, *kernels,
      plan::bind(problem, sizes, q, kv, outputs.out,
                 {.sinks = sinks, .lse = outputs.lse, .max_scores = outputs.max_scores}, {},
                 [](Device device) { return device; }));
}

TEST_F(Devices, HostTensorsOfAnyLayoutAreStaged) {
  bool shared = false;
  for (const Layout layout : kLayouts) {
    shared = !shared;
    Problem problem(
        DType::bf16, {3, 4, 2, 5, 9, 6, 7, shared},
        {.mask_mod = masks::padding(integers({9, 3, 4})),
         .sinks = guarded_copy(random_tensor(DType::f32, {4}, 1), DType::f16, Layout::reversed),
         .kv_lens = integers({8, 0, 5})});
    for (Tensor* tensor : {&problem.q, &problem.k, &problem.v}) {
      *tensor = guarded_copy(*tensor, tensor->dtype(), layout);
    }
    problem.out_layout = layout;
    plan::Problem described;
    const plan::Sizes sizes =
        plan::describe_dense(problem.q, problem.k, problem.v, problem.options, described);
    const Outputs outputs(problem);
    stage(described, sizes, problem.q, {problem.k, problem.v}, outputs, problem.options.sinks);
    EXPECT_TRUE(same_bits(outputs, run(problem, reference().execution))) << problem.describe();
    poison(outputs.out);
    EXPECT_TRUE(is_poisoned(outputs.out));
  }
}

TEST_F(Devices, PagedAndPackedKeysAreStaged) {
  const Tensor q = random_tensor(DType::f32, {5, 4, 6}, 1);
  const auto keys = [](const Dims& sizes, const Dims& rows) {
    return KeyValues{random_tensor(DType::i8, sizes, 2, 9), random_tensor(DType::i8, sizes, 3, 9),
                     random_tensor(DType::f32, rows, 4, 0.1), random_tensor(DType::f32, rows, 5)};
  };
  const Tensor starts = integers({0, 2, 2, 5});
  const std::vector<std::pair<KeyValues, RaggedBatch>> forms = {
      {keys({20, 2, 6}, {20, 2}), {.q_starts = starts, .kv_starts = integers({0, 7, 11, 20})}},
      {keys({30, 2, 4, 6}, {30, 2, 4}),
       {.q_starts = starts,
        .kv_lens = integers({11, 4, 6}),
        .page_table = integers({-1, 29, 3, -1, -1, -1, 17, 29, -1}).view({3, 3}),
        .window = 5}}};
  for (const auto& [kv, batch] : forms) {
    const auto outputs = [&] {
      return Outputs(poisoned(DType::f32, q.sizes()), poisoned(DType::f32, {5, 4}),
                     poisoned(DType::f32, {5, 4}));
    };
    const Outputs expected = outputs();
    attention(q, kv, expected.out, batch,
              {.lse = expected.lse,
               .max_scores = expected.max_scores,
               .execution = reference().execution});
    plan::Problem described;
    const plan::Sizes sizes = plan::describe_ragged(q, kv, batch, {}, described);
    const Outputs got = outputs();
    stage(described, sizes, q, kv, got, {});
    EXPECT_TRUE(same_bits(got, expected));
  }
}

// Each mask and each score mod is in one kernel. The kernels and dtypes take turns.
TEST_F(Devices, EveryReadyMadeModCompiles) {
  const Shape shape = {.batch = 2, .heads = 2, .q_len = 283, .kv_len = 301, .qk_dim = 64};
  const std::vector<Variant> masks = ready_made_masks(shape);
  const std::vector<Variant> scores = ready_made_scores(shape);
  for (std::size_t i = 0; i < scores.size(); ++i) {
    MaskMod mask;
    for (std::size_t j = i; j < masks.size(); j += scores.size()) {
      mask = mask & masks[j].mask;
    }
    const Problem problem(
        kDTypes.at((i + 1) % 3), shape,
        {.score_mod = scores[i].score, .mask_mod = mask, .dropout = i < 2 ? 0.5 : 0});
    const bool hopper = i % 2 == 0 && problem.q.dtype() != DType::f32;
    const GpuCall call(problem,
                       {.cuda_kernel = hopper ? CudaKernel::hopper : CudaKernel::portable});
    const std::vector<DriverCall> calls = calls_of([&] { call.call(); });
    EXPECT_GT(count(calls, "load"), 0) << scores[i].name;
    EXPECT_GT(count(calls, "launch"), 0) << scores[i].name;
  }
}

}  // namespace
}  // namespace flexattn::test
