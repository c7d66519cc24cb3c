// Calls on tensors that lie on a real GPU, for each target that FLEXATTN_TEST_TARGETS names.
// run_gpu.sh also runs `Sanitized` under compute-sanitizer, and `Alone` beside no other process.

#include <gtest/gtest.h>

#include <algorithm>
#include <thread>

#include "core/check.h"
#include "cuda/compiler.h"
#include "cuda/on_gpu.h"
#include "dispatch/ragged_batch.h"
#include "support/errors.h"
#include "support/oracle.h"
#include "support/ready_made.h"

namespace flexattn::test {
namespace {

Outputs run_on_gpu(const Problem& problem, const Execution& execution) {
  const GpuCall call(problem, execution);
  call.call();
  return call.take();
}

// Prefill, and few queries over split keys. No length divides by a tile.
std::vector<Problem> busy_problems(DType dtype, std::int64_t dim = 64) {
  std::vector<Problem> problems;
  for (const auto& [q_len, kv_len] : {std::pair(333, 397), {2, 2503}}) {
    const Tensor ids = tabulate(DType::i32, {kv_len}, [](const Dims& i) { return i[0] > 170; });
    const std::vector<Captured> tables = {Captured(random_tensor(DType::bf16, {kv_len}, 1), "bias"),
                                          Captured(random_tensor(DType::f32, {4}, 2), "gain")};
    problems.emplace_back(
        dtype, Shape{2, 4, 2, q_len, kv_len, dim},
        AttentionOptions{
            .score_mod = ScoreMod::parse("score + gain[h] * bias[q] * bias[kv]", tables),
            .block_mask = BlockMask::create(masks::causal() & masks::document(ids),
                                            {.q_len = kv_len, .kv_len = kv_len}),
            .sinks = random_tensor(DType::f32, {4}, 3),
            .q_offset = kv_len - q_len});
  }
  return problems;
}

void copy_on(CUstream stream, const Tensor& to, const Tensor& from) {
  FLEXATTN_CUDA(cuMemcpyDtoDAsync, cuda::address_of(to.data()), cuda::address_of(from.data()),
                bytes_of(from).size(), stream);
}

TEST(Gpu, IsThere) {
  on_gpu_targets([](const Execution& /*execution*/) {
    const Tensor values = integers({1, 2, 3});
    const Tensor back = poisoned(DType::i32, {3});
    copy_back(back, to_gpu(values));
    EXPECT_TRUE(same_bits(back, values));
  });
}

TEST(Gpu, EveryScoreModBlockSizeAndDType) {
  on_gpu_targets([](const Execution& execution) {
    const Shape shape = {.heads = 2, .q_len = 523, .kv_len = 601, .qk_dim = 128};
    for (const DType dtype : kDTypes) {
      for (const Variant& variant : ready_made_scores(shape)) {
        if (!takes_turn()) {
          continue;
        }
        Problem problem(dtype, shape, {.score_mod = variant.score, .mask_mod = variant.mask});
        const Oracle oracle(problem);
        for (const auto& [rows, keys] : {std::pair(128, 128), {256, 256}, {128, 256}, {256, 128}}) {
          problem.options = {.score_mod = variant.score,
                             .block_mask = BlockMask::create(
                                 variant.mask, {{}, {}, shape.q_len, shape.kv_len, rows, keys})};
          const GpuCall call(problem, execution);
          const Plan plan = call.plan();
          EXPECT_LT(plan.workspace_bytes(), bytes_of(problem.q).size() * 8);
          call.run(plan);
          EXPECT_TRUE(oracle.accepts(call.take())) << variant.name << ", " << problem.describe();
        }
      }
    }
  });
}

// The scores alone would take 275 GB.
TEST(Gpu, ALongSequenceRunsInBoundedMemory) {
  on_gpu_targets([](const Execution& execution) {
    constexpr std::int64_t kLength = 1 << 18;
    Problem problem(DType::bf16, {.q_len = kLength, .kv_len = kLength, .qk_dim = 64},
                    {.score_mod = scores::softcap(30), .mask_mod = masks::causal()});
    const GpuCall call(problem, execution);
    const Plan plan = call.plan();
    EXPECT_LT(plan.workspace_bytes(), bytes_of(problem.q).size() * 8);
    call.run(plan);
    problem.q = problem.q.slice(2, kLength - 2, kLength);
    problem.options.q_offset = kLength - 2;
    EXPECT_TRUE(Oracle(problem).accepts(call.take().slice(2, kLength - 2, kLength)));
  });
}

// Tensor cores truncate their sums, so these would drift downwards, by 15 roundings of f16.
TEST(Gpu, AMillionValuesOfOneSignStayWithinTheBound) {
  on_gpu_targets([](const Execution& execution) {
    Problem problem(DType::f16, {.q_len = 66, .kv_len = (1 << 20) + 5, .qk_dim = 8},
                    {.mask_mod = MaskMod::parse("(kv < 1000) | (kv > 40000 * (q // 64))")});
    fill(problem.v, 1.3);
    const Outputs all = run_on_gpu(problem, execution);
    // The last rows get the same bits in a band that visits other tiles.
    problem.q = problem.q.slice(2, 1, 66);
    problem.options.q_offset = 1;
    EXPECT_TRUE(same_bits(run_on_gpu(problem, execution), all.slice(2, 1, 66)));
    problem.q = problem.q.slice(2, 62, 65);
    problem.options.q_offset = 63;
    EXPECT_TRUE(Oracle(problem).accepts(all.slice(2, 63, 66)));
  });
}

TEST(Gpu, TensorsOfAnyLayout) {
  on_gpu_targets([](const Execution& execution) {
    for (const Problem& plain : busy_problems(DType::f16)) {
      const Oracle oracle(plain);
      for (const Layout layout : kLayouts) {
        Problem problem = plain;
        for (Tensor* tensor : {&problem.q, &problem.k, &problem.v}) {
          *tensor = guarded_copy(*tensor, tensor->dtype(), layout);
        }
        problem.out_layout = layout;
        EXPECT_TRUE(oracle.accepts(run_on_gpu(problem, execution))) << problem.describe();
      }
    }
  });
}

TEST(Gpu, TheMaskModOfACallMayReadATableOnTheGpu) {
  on_gpu_targets([](const Execution& execution) {
    const Tensor ids = tabulate(DType::i32, {300}, [](const Dims& i) { return i[0] / 70; });
    const Problem problem(DType::bf16, {.q_len = 300, .kv_len = 300},
                          {.mask_mod = masks::document(ids)});
    GpuCall call(problem, execution);
    call.options.mask_mod = MaskMod::parse("doc[q] == doc[kv]", {Captured(to_gpu(ids), "doc")});
    call.call();
    EXPECT_TRUE(Oracle(problem).accepts(call.take()));
  });
}

TEST(Gpu, TwentyRunsGiveTheSameBits) {
  on_gpu_targets([](const Execution& execution) {
    for (const DType dtype : kDTypes) {
      for (const Problem& problem : busy_problems(dtype)) {
        const GpuCall call(problem, execution);
        const Plan plan = call.plan();
        call.run(plan);
        const Outputs first = call.take();
        EXPECT_TRUE(Oracle(problem).accepts(first)) << problem.describe();
        for (int round = 1; round < 20; ++round) {
          call.run(plan);
          ASSERT_TRUE(same_bits(call.take(), first)) << "run " << round << problem.describe();
        }
      }
    }
  });
}

// Each size is at the edge of a tile shape, or comes in pieces.
TEST(Gpu, HeadSizesOfEveryTileShape) {
  on_gpu_targets([](const Execution& execution) {
    std::size_t round = 0;
    for (const auto& [qk_dim, v_dim] : {std::pair(32, 256),
                                        {160, 160},
                                        {192, 128},
                                        {256, 256},
                                        {256, 40},
                                        {320, 328},
                                        {576, 512},
                                        {1000, 600}}) {
      const DType dtype = ++round % 2 == 0 ? DType::bf16 : DType::f16;
      for (const auto& [q_len, kv_len] : {std::pair(150, 281), {3, 700}}) {
        const Problem problem(dtype, {2, 2, 1, q_len, kv_len, qk_dim, v_dim},
                              {.mask_mod = masks::causal(), .q_offset = kv_len - q_len});
        EXPECT_TRUE(Oracle(problem).accepts(run_on_gpu(problem, execution))) << problem.describe();
      }
    }
  });
}

// Each size and storage has another tile shape in the decode kernel, which takes the first three
// requests. The last shares the call, but not the kernel.
TEST(Gpu, DecodeInEveryTileShapeAndStorage) {
  on_gpu_targets([](const Execution& execution) {
    for (const auto& [qk_dim, v_dim] : {std::pair(16, 48), {128, 128}, {256, 256}, {75, 130}}) {
      for (const auto& [dtype, storage] : {std::pair(DType::bf16, DType::bf16),
                                           {DType::bf16, DType::i8},
                                           {DType::f16, DType::fp8_e4m3}}) {
        if (!takes_turn()) {
          continue;
        }
        const Batch batch({dtype, storage, 4, 2, qk_dim, v_dim},
                          {{1, 2900}, {8, 281}, {3, 5}, {9, 100}}, {.mask_mod = masks::causal()});
        const Outputs packed = Call(batch, {.page_size = 0}).run(execution);
        EXPECT_TRUE(BatchOracle(batch).accepts(packed)) << qk_dim << ", " << to_string(storage);
        EXPECT_TRUE(same_bits(Call(batch, {.page_size = 3}).run(execution), packed)) << qk_dim;
      }
    }
  });
}

// In a batch that fills the GPU evenly, one block takes all the parts of a request. One hidden
// value is not finite, and 12 rows are joined in two halves.
TEST(Sanitized, DecodeHasTheSameBitsAloneAndInABatch) {
  on_gpu_targets([](const Execution& execution) {
    if (!takes_turn()) {
      return;
    }
    const cuda::DeviceGuard guard(0);
    const Int requests = cuda::properties(0).multiprocessors;
    Problem batch(DType::bf16, {requests, 4, 1, 3, 700, 8, 8, true},
                  {.mask_mod = MaskMod::parse("(kv != 300) & (kv <= q + 690)"),
                   .sinks = random_tensor(DType::f32, {4}, 1)});
    fill(batch.v.slice(2, 300, 301), kNan);
    Problem alone = batch;
    alone.q = batch.q.slice(0, 0, 1);
    for (const auto& [problem, split] :
         {std::pair(&batch, " 0 requests"), {&alone, " 1 requests"}}) {
      const std::string text = make_plan(*problem, execution).explain();
      EXPECT_NE(text.find(split), std::string::npos) << text;
    }
    const Outputs expected = run(alone, execution);
    EXPECT_TRUE(Oracle(alone).accepts(expected));
    EXPECT_TRUE(same_bits(run(batch, execution).slice(0, 0, 1), expected));
  });
}

// More items than the GPU runs at once, so each block of the Hopper kernel takes many in a row:
// short and long, with one slab of rows and with more, copied by TMA and by threads.
Batch crowded_batch(const Model& model, Int requests) {
  Random random(1);
  std::vector<Lengths> lengths;
  for (Int r = 0; r < requests; ++r) {
    const Int q_len = random.pick({1, 1, 1, 2, 40, 65, 130});
    lengths.push_back({q_len, q_len + random.between(0, q_len < 3 ? 1500 : 150)});
  }
  // Narrow heads without a mask have three slabs.
  return {model, lengths, {.mask_mod = model.qk_dim > 64 ? masks::causal() : MaskMod()}};
}

TEST(Gpu, ManyItemsOfEveryKindFollowEachOther) {
  on_gpu_targets([](const Execution& execution) {
    for (const auto& [storage, dim] :
         {std::pair(DType::bf16, 64), {DType::bf16, 128}, {DType::bf16, 256}, {DType::i8, 128}}) {
      if (!takes_turn()) {
        continue;
      }
      const Batch batch = crowded_batch({DType::bf16, storage, 16, 8, dim}, 40);
      const Outputs first = Call(batch, {.page_size = 0}).run(execution);
      EXPECT_TRUE(BatchOracle(batch).accepts(first)) << dim;
      for (const Int page_size : {1, 16, 24, 256}) {
        EXPECT_TRUE(same_bits(Call(batch, {.page_size = page_size}).run(execution), first))
            << "head size " << dim << ", pages of " << page_size;
      }
    }
  });
}

// The queries arrive on the stream, behind slow work: a kernel anywhere else would read zeros.
TEST(Gpu, WorkGoesOnTheCallersStream) {
  on_gpu_targets([](Execution execution) {
    const Stream stream;
    execution.stream = stream.get();
    const cuda::Buffer ballast = cuda::Buffer::lasting(0, std::size_t{1} << 28);
    for (const Problem& problem : busy_problems(DType::bf16)) {
      GpuCall call(problem, execution);
      const Tensor queries = call.q;
      call.q = to_gpu(Tensor::zeros(DType::bf16, queries.sizes()));
      const Plan plan = call.plan();
      for (int round = 0; round < 100; ++round) {
        FLEXATTN_CUDA(cuMemsetD8Async, cuda::address_of(ballast.data()), 0, ballast.size(),
                      stream.get());
      }
      copy_on(stream.get(), call.q, queries);
      call.run(plan);
      EXPECT_TRUE(Oracle(problem).accepts(call.take(stream.get())));
    }
  });
}

// The kernel waits behind slow work while its mask goes, and other masks ask for memory.
TEST(Gpu, AMaskMayBeDroppedWhileItsKernelIsQueued) {
  on_gpu_targets([](Execution execution) {
    const Stream stream;
    execution.stream = stream.get();
    const cuda::Buffer ballast = cuda::Buffer::lasting(0, std::size_t{1} << 28);
    const auto documents = [](std::int64_t length) {
      const Tensor ids = tabulate(DType::i32, {333}, [&](const Dims& i) { return i[0] / length; });
      return BlockMask::create(masks::document(ids), {{}, {}, 333, 333, 50, 50});
    };
    const Problem problem(DType::bf16, {.q_len = 333, .kv_len = 333},
                          {.block_mask = documents(90)});
    GpuCall call(problem, execution);
    call.options.block_mask = documents(90);
    const Plan compiled = GpuCall(problem, execution).plan();
    for (int round = 0; round < 500; ++round) {
      FLEXATTN_CUDA(cuMemsetD8Async, cuda::address_of(ballast.data()), 0, ballast.size(),
                    stream.get());
    }
    call.call();
    call.options.block_mask = documents(70);
    const Plan other = call.plan();
    EXPECT_TRUE(Oracle(problem).accepts(call.take(stream.get())));
  });
}

TEST(Gpu, APlannedRunIsCapturedAndReplayed) {
  on_gpu_targets([](const Execution& execution) {
    const Stream stream;
    for (Problem problem : busy_problems(DType::bf16)) {
      for (const bool own_workspace : {true, false}) {
        const GpuCall call(problem, execution);
        const Plan plan = call.plan();
        const cuda::Buffer workspace =
            cuda::Buffer::lasting(0, own_workspace ? plan.workspace_bytes() : 0);
        const Tensor status = to_gpu(integers({-1}));
        CUgraph graph = nullptr;
        FLEXATTN_CUDA(cuStreamBeginCapture, stream.get(), CU_STREAM_CAPTURE_MODE_GLOBAL);
        EXPECT_NO_THROW(call.run(plan, {.workspace = {workspace.data(), workspace.size()},
                                        .status = status,
                                        .stream = stream.get()}));
        FLEXATTN_CUDA(cuStreamEndCapture, stream.get(), &graph);
        EXPECT_TRUE(is_all(call.take().out, kNan)) << "capturing ran something";

        CUgraphExec replay = nullptr;
        FLEXATTN_CUDA(cuGraphInstantiateWithFlags, &replay, graph, 0);
        for (const std::uint64_t seed : {11, 12}) {
          problem.q = random_tensor(DType::bf16, problem.q.sizes(), seed);
          const Tensor queries = to_gpu(problem.q);
          copy_on(stream.get(), call.q, queries);
          FLEXATTN_CUDA(cuGraphLaunch, replay, stream.get());
          EXPECT_TRUE(Oracle(problem).accepts(call.take(stream.get()))) << problem.describe();
        }
        FLEXATTN_CUDA(cuGraphExecDestroy, replay);
        FLEXATTN_CUDA(cuGraphDestroy, graph);
      }
    }
  });
}

// No NVRTC knows sm_81, so the driver compiles this kernel from PTX.
TEST(Gpu, AKernelIsLoadedAndDroppedBesideACapture) {
  on_gpu_targets([](const Execution& /*execution*/) {
    const Stream stream;
    const Tensor word = to_gpu(integers({1}));
    const std::string ptx =
        cuda::compile({"extern \"C\" __global__ void f() {}", "sm_81", {"f"}})->cubin();
    CUgraph graph = nullptr;
    FLEXATTN_CUDA(cuStreamBeginCapture, stream.get(), CU_STREAM_CAPTURE_MODE_GLOBAL);
    cuda::clear_word(word.data_as<std::int32_t>(), stream.get());
    std::thread([&] { EXPECT_NO_THROW(cuda::Program({"f"}, ptx, "").function(0, 0)); }).join();
    cuda::clear_word(word.data_as<std::int32_t>(), stream.get());
    FLEXATTN_CUDA(cuStreamEndCapture, stream.get(), &graph);
    FLEXATTN_CUDA(cuGraphDestroy, graph);
  });
}

TEST(Gpu, TheStatusNamesTheTableAndIsClearedByTheNextRun) {
  on_gpu_targets([](const Execution& execution) {
    const std::vector<Captured> tables = {Captured(integers({0}), "shift"),
                                          Captured(random_tensor(DType::f32, {200}, 1), "bias")};
    for (const std::int64_t q_len : {1, 150}) {
      const Problem problem(DType::bf16, {.q_len = q_len, .kv_len = 200, .qk_dim = 64},
                            {.score_mod = ScoreMod::parse("score + bias[kv + shift[0]]", tables)});
      GpuCall call(problem, execution);
      call.options.status = to_gpu(integers({-1}));
      const Plan plan = call.plan();
      const auto check = [&](const RunOptions& options) {
        call.run(plan, options);
        const Tensor status = integers({-1});
        copy_back(status, call.options.status);
        plan.check_status(*status.data_as<std::int32_t>());
      };
      const std::vector<Captured> captures = call.options.score_mod.captures();
      const std::vector<Binding> past_the_end = {
          {*std::ranges::find(captures, "shift", &Captured::name), to_gpu(integers({1}))}};
      EXPECT_TRUE(fails_with(ErrorCode::mod_fault, {"score mod", "'bias'"},
                             [&] { check({.captures = past_the_end}); }));
      EXPECT_NO_THROW(check({}));
      EXPECT_TRUE(Oracle(problem).accepts(call.take()));
    }
  });
}

TEST(Alone, AfterRunningOutOfMemoryTheNextCallWorks) {
  on_gpu_targets([](const Execution& execution) {
    const Problem small(DType::bf16, {.q_len = 100, .kv_len = 100, .qk_dim = 64});
    const Outputs before = run(small, execution);
    // Its queries and its output take 512 MB each.
    const Tensor q = small.q.slice(2, 0, 1).expand({1, 1, 1 << 22, 64});
    const Tensor out = sparse_zeros(DType::bf16, q.sizes());
    {
      const cuda::DeviceGuard guard(0);
      std::size_t free = 0;
      std::size_t total = 0;
      FLEXATTN_CUDA(cuMemGetInfo, &free, &total);
      const cuda::Buffer hog = cuda::Buffer::lasting(0, free - (std::size_t{256} << 20));
      EXPECT_TRUE(fails_with(ErrorCode::out_of_memory, {"cuda:0"}, [&] {
        attention(q, small.k, small.v, out, {.execution = execution});
      }));
      EXPECT_TRUE(same_bits(run(small, execution), before));
    }
    EXPECT_TRUE(Oracle(small).accepts(run(small, execution)));
  });
}

// Every tensor and table has an allocation of exactly its size.
TEST(Sanitized, RaggedLengthsAndExactTables) {
  on_gpu_targets([](const Execution& execution) {
    for (const auto& [dtype, dim] :
         {std::pair(DType::bf16, 128), {DType::f16, 80}, {DType::f32, 24}}) {
      for (const Problem& problem : busy_problems(dtype, dim)) {
        if (takes_turn()) {
          EXPECT_TRUE(Oracle(problem).accepts(run_on_gpu(problem, execution)))
              << problem.describe();
        }
      }
    }
  });
}

// With this many heads, a run finds each tile's visible pairs once. One head alone does not.
TEST(Sanitized, MasksThatManyHeadsShare) {
  on_gpu_targets([](const Execution& execution) {
    if (!takes_turn()) {
      return;
    }
    const Captured doc(tabulate(DType::i32, {601}, [](const Dims& i) { return i[0] / 170; }),
                       "doc");
    const MaskMod mod = MaskMod::parse("(doc[q] == doc[kv]) & ((q + kv + b) % 5 != 0)", {doc});
    Problem problem(DType::bf16, {2, 32, 1, 601, 601, 8}, {.mask_mod = mod});
    const Oracle oracle(problem);
    for (const std::int64_t block : {128, 100}) {
      problem.options = {.block_mask = BlockMask::create(mod, {2, {}, 601, 601, block, block})};
      const Plan plan = make_plan(problem, execution);
      EXPECT_EQ(plan.explain().find("by 0 reused"), std::string::npos) << plan.explain();
      const Outputs all = run(plan, problem);
      EXPECT_TRUE(oracle.accepts(all));
      Problem alone = problem;
      alone.q = problem.q.slice(1, 0, 1);
      EXPECT_TRUE(same_bits(run(alone, execution), all.slice(1, 0, 1)));
    }
    problem.options = {.mask_mod = mod, .kv_offset = 1};
    EXPECT_TRUE(fails_with(ErrorCode::mod_fault, {"doc"}, [&] { run(problem, execution); }));
  });
}

TEST(Sanitized, PagesTreesAndWindows) {
  on_gpu_targets([](const Execution& execution) {
    for (const auto& [storage, page_size] :
         {std::pair(DType::bf16, 16), {DType::bf16, 3}, {DType::fp8_e4m3, 32}, {DType::bf16, 0}}) {
      if (!takes_turn()) {
        continue;
      }
      Batch batch = crowded_batch({DType::bf16, storage, 8, 4, page_size > 0 ? 72 : 40}, 24);
      if (page_size == 3) {
        batch.window = 300;
        for (Sequence& sequence : batch.sequences) {
          for (Int token = 0; token < sequence.q_len; ++token) {
            sequence.parents.push_back((token + 1) / 2 - 1);
          }
        }
      }
      const Call call(batch, {.page_size = page_size, .skips_pages = page_size == 3});
      EXPECT_TRUE(BatchOracle(batch).accepts(call.run(execution)));
    }
  });
}

}  // namespace
}  // namespace flexattn::test
