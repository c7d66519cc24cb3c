// Mods' faults without a status, and hidden keys that are not finite, on a real GPU. See
// gpu_test.cc.

#include <gtest/gtest.h>

#include "cuda/on_gpu.h"
#include "support/errors.h"
#include "support/oracle.h"

namespace flexattn::test {
namespace {

// Reads `limit` out of range for the second query alone, and only at the key 5. Otherwise it is 9.
constexpr const char* kFaulty = "limit[place[q] * (kv == 5)]";

std::vector<Captured> faulty_tables(std::int64_t q_len, double place) {
  return {
      Captured(integers({9}), "limit"),
      Captured(tabulate(DType::i32, {q_len}, [&](const Dims& i) { return i[0] == 1 ? place : 0; }),
               "place")};
}

Problem with_faulty_mod(const Shape& shape, bool in_mask, double place) {
  const std::vector<Captured> tables = faulty_tables(shape.q_len, place);
  if (!in_mask) {
    return {DType::bf16,
            shape,
            {.score_mod = ScoreMod::parse(std::string("score + kv % 3 * ") + kFaulty, tables)}};
  }
  const BlockMask partial = BlockMask::create(MaskMod::parse("kv % 2 == 0"),
                                              {.q_len = shape.q_len, .kv_len = shape.kv_len});
  return {DType::bf16,
          shape,
          {.block_mask = partial.with_live_mask_mod(
               MaskMod::parse(std::string("(q + kv) % 11 < ") + kFaulty, tables))}};
}

// Prefill, split keys, and a mask that many heads share.
TEST(GpuFaults, SpoilTheirRowsAndFailTheNextCall) {
  on_gpu_targets([](const Execution& execution) {
    for (const bool in_mask : {false, true}) {
      for (const Shape& shape :
           {Shape{2, 2, 1, 150, 200, 64}, {2, 2, 1, 3, 3000, 64}, {2, 32, 1, 400, 400, 64}}) {
        const Problem sound = with_faulty_mod(shape, in_mask, 0);
        SCOPED_TRACE(sound.describe());
        const GpuCall next(sound, execution);
        next.call();
        const Outputs expected = next.take();
        EXPECT_TRUE(Oracle(sound).accepts(expected));
        {
          const GpuCall call(with_faulty_mod(shape, in_mask, 1), execution);
          call.call();
          const Outputs got = call.take();
          const Outputs row = got.slice(2, 1, 2);
          for (const Tensor& output : {row.out, row.lse, row.max_scores}) {
            EXPECT_TRUE(is_all(output, kNan));
          }
          for (const auto& [begin, end] :
               {std::pair<std::int64_t, std::int64_t>(0, 1), {2, shape.q_len}}) {
            EXPECT_TRUE(same_bits(got.slice(2, begin, end), expected.slice(2, begin, end)));
          }
        }
        EXPECT_TRUE(fails_with(ErrorCode::mod_fault,
                               {"earlier call", in_mask ? "mask mod" : "score mod", "'limit'"},
                               [&] { next.call(); }));
        EXPECT_TRUE(is_all(next.take().out, kNan)) << "the call that failed wrote something";
        next.call();
        EXPECT_TRUE(same_bits(next.take(), expected));
      }
    }
  });
}

TEST(GpuFaults, AtHiddenKeysAreHarmless) {
  on_gpu_targets([](const Execution& execution) {
    Problem problem = with_faulty_mod({2, 2, 1, 150, 200, 64}, false, 1);
    problem.options.mask_mod = masks::causal();
    const GpuCall call(problem, execution);
    for (int round = 0; round < 2; ++round) {
      call.call();
      EXPECT_TRUE(Oracle(problem).accepts(call.take()));
    }
  });
}

TEST(GpuFaults, AreToldAfterEachReplayOfAGraph) {
  on_gpu_targets([](const Execution& execution) {
    const Stream stream;
    const Shape shape = {2, 2, 1, 150, 200, 64};
    const GpuCall next(with_faulty_mod(shape, false, 0), execution);
    const GpuCall call(with_faulty_mod(shape, false, 1), execution);
    CUgraph graph = nullptr;
    {
      const Plan plan = call.plan();
      FLEXATTN_CUDA(cuStreamBeginCapture, stream.get(), CU_STREAM_CAPTURE_MODE_GLOBAL);
      EXPECT_NO_THROW(call.run(plan, {.stream = stream.get()}));
      FLEXATTN_CUDA(cuStreamEndCapture, stream.get(), &graph);
    }
    CUgraphExec replay = nullptr;
    FLEXATTN_CUDA(cuGraphInstantiateWithFlags, &replay, graph, 0);
    for (int round = 0; round < 2; ++round) {
      FLEXATTN_CUDA(cuGraphLaunch, replay, stream.get());
      EXPECT_TRUE(is_all(call.take(stream.get()).out.slice(2, 1, 2), kNan));
      EXPECT_TRUE(fails_with(ErrorCode::mod_fault, {"'limit'"}, [&] { next.call(); }));
      EXPECT_NO_THROW(next.call());
    }
    FLEXATTN_CUDA(cuGraphExecDestroy, replay);
    FLEXATTN_CUDA(cuGraphDestroy, graph);
  });
}

// Tiles of keys and bands of queries straddle the three documents, of which the second has values
// that are not finite.
void expect_kept_apart(const Shape& shape, DType dtype, const Execution& execution) {
  constexpr std::int64_t kBegin = 90;
  constexpr std::int64_t kEnd = 170;
  const Tensor ids = tabulate(DType::i32, {shape.kv_len},
                              [](const Dims& i) { return (i[0] >= kBegin) + (i[0] >= kEnd); });
  const Problem problem(dtype, shape, {.mask_mod = masks::document(ids)});
  SCOPED_TRACE(problem.describe());
  const Outputs clean = run(problem, execution);
  const auto set = [&](std::int64_t key, std::int64_t column, double value) {
    fill(problem.v.slice(2, key, key + 1).slice(3, column, column + 1), value);
  };
  set(kBegin, 0, kNan);
  set(kBegin, 1, kInf);
  set(kEnd - 1, 2, -kInf);
  set(kBegin, 3, kInf);
  set(kEnd - 1, 3, -kInf);
  const Outputs got = run(problem, execution);
  EXPECT_TRUE(same_bits(got.slice(2, 0, kBegin), clean.slice(2, 0, kBegin)));
  EXPECT_TRUE(same_bits(got.slice(2, kEnd, shape.q_len), clean.slice(2, kEnd, shape.q_len)));
  const Tensor seen = got.out.slice(2, kBegin, kEnd);
  for (const auto& [column, value] : {std::pair(0, kNan), {1, kInf}, {2, -kInf}, {3, kNan}}) {
    EXPECT_TRUE(is_all(seen.slice(3, column, column + 1), value)) << "column " << column;
  }
  EXPECT_TRUE(same_bits(seen.slice(3, 4, shape.v_dim),
                        clean.out.slice(2, kBegin, kEnd).slice(3, 4, shape.v_dim)));
}

// Each block of the Hopper kernel takes more items than it has slots, and repeats two in three.
TEST(Gpu, ManyItemsWithValuesThatAreNotFinite) {
  on_gpu_targets([](const Execution& execution) {
    for (const auto& [qk_dim, v_dim] : {std::pair(32, 32), {16, 300}, {256, 256}}) {
      if (takes_turn()) {
        expect_kept_apart({2, qk_dim + v_dim < 100 ? 400 : 40, 2, 301, 301, qk_dim, v_dim},
                          DType::bf16, execution);
      }
    }
  });
}

TEST(Sanitized, ValuesThatAreNotFinite) {
  on_gpu_targets([](const Execution& execution) {
    for (const DType dtype : kDTypes) {
      if (takes_turn()) {
        expect_kept_apart({1, 2, 1, 201, 201, 40}, dtype, execution);
      }
    }
  });
}

}  // namespace
}  // namespace flexattn::test
