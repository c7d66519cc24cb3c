// The backward kernels' shapes, source and lists. It needs no GPU.

#include <gtest/gtest.h>

#include <array>
#include <map>

#include "cuda/backward_kernels.h"
#include "cuda/codegen.h"
#include "cuda/key_lists.h"
#include "expr/evaluate.h"
#include "plan/dense.h"
#include "support/problem.h"

namespace flexattn::test {
namespace {

namespace kernel = cuda::kernel;

// The checks of each (request, first head, heads, first token, rows, tile of keys).
using Tiles = std::multimap<std::array<int, 6>, int>;

Tiles tiles_of(const cuda::WorkLists& lists) {
  Tiles tiles;
  for (const kernel::Work& work : lists.works) {
    const kernel::Band& band = lists.bands[work.band];
    for (int index = band.first_stretch; index < band.end_stretch; ++index) {
      auto [begin, end, checks] = lists.stretches[index];
      for (int tile = begin; tile < end && checks != kernel::kHidden; ++tile) {
        tiles.insert({{work.request, work.head, band.heads, band.token, band.rows, tile}, checks});
        checks += (checks & kernel::kMarked) != 0 ? kernel::kMarkStep : 0;
      }
    }
  }
  return tiles;
}

Tiles tiles_of(const cuda::KeyWorkLists& lists, int group, int q_len) {
  Tiles tiles;
  for (const kernel::KeyWork& work : lists.works) {
    for (int b = work.request; b < work.request + work.requests; ++b) {
      const kernel::KeyPlanes& planes = lists.planes[b];
      if (work.tile >= planes.tiles) {
        continue;
      }
      const int list = planes.first + work.kv_head * planes.head_step + work.tile;
      for (int index = lists.starts[list]; index < lists.starts[list + 1]; ++index) {
        const auto [begin, end, checks, head, repeats] = lists.stretches[index];
        const int heads = std::min(planes.band_heads, group - head);
        for (int at = begin * repeats; at < end * repeats; ++at) {
          const int token = at / repeats * planes.band_tokens;
          tiles.insert({{b, work.kv_head * group + head + at % repeats, heads, token,
                         heads * std::min(planes.band_tokens, q_len - token), work.tile},
                        checks});
        }
      }
    }
  }
  return tiles;
}

TEST(KeyLists, HoldTheTilesOfTheQueriesListsOnce) {
  std::int64_t marks = 0;
  for (const char* mask : {"q >= kv", "(q - kv < 200 * b) & (q > 130)", "kv // 128 % 3 == h % 3"}) {
    for (const auto& [q_len, group] : {std::pair(3, 2), {333, 2}, {50, 7}, {2, 131}}) {
      const Problem call(
          DType::bf16, {4, 2 * group, 2, q_len, 600, 1},
          {.mask_mod = MaskMod::parse(mask), .kv_lens = integers({600, 600, 0, 257})});
      plan::Problem problem;
      plan::describe_dense(call.q, call.k, call.v, call.options, problem);
      for (const auto& [side, folds] : {std::pair(64, true), {128, true}, {128, false}}) {
        const cuda::Tiling tiling = {side, side, 1, 1, 1 << 20, false, folds};
        const cuda::WorkLists lists = cuda::list_work(problem, tiling);
        marks += lists.counts.marks;
        for (const bool shared : {false, true}) {
          const cuda::KeyWorkLists by_keys =
              cuda::list_key_work(problem, tiling, lists, {600, shared});
          EXPECT_EQ(by_keys.works.size(), (shared ? 1 : 4) * 2 * ceil_div(600, side));
          EXPECT_TRUE(tiles_of(by_keys, group, q_len) == tiles_of(lists)) << mask << ", " << q_len;
        }
      }
    }
  }
  EXPECT_GT(marks, 0);
}

// Otherwise a request's bits would depend on its batch mates.
TEST(KeyLists, SegmentsFillAGpuAndDependOnTheRequestAlone) {
  const cuda::Tiling tiling = {128, 128, 1, 132, 1 << 20, false};
  const auto segments_of_first = [&](std::int64_t batch, std::int64_t room) {
    std::vector<std::int64_t> lengths(batch, room);
    lengths[0] = 4096;
    const Problem call(DType::bf16, {batch, 1, 1, 4096, room, 1}, {.kv_lens = integers(lengths)});
    plan::Problem problem;
    plan::describe_dense(call.q, call.k, call.v, call.options, problem);
    const cuda::WorkLists lists = cuda::list_work(problem, tiling);
    const cuda::KeyWorkLists by_keys = cuda::list_key_work(problem, tiling, lists, {room, false});
    return std::pair(lists.segments[0],
                     std::ranges::find(by_keys.works, 0, &kernel::KeyWork::request)->segment);
  };
  // 32 works of 32 tiles, on 132 multiprocessors.
  EXPECT_EQ(segments_of_first(1, 4096), std::pair(8, 8));
  EXPECT_EQ(segments_of_first(5, 9000), std::pair(8, 8));
}

TEST(BackwardShapes, FitTheSmallestGpuAndAHopper) {
  expr::Derivative with_tables;
  with_tables.terms.resize(1);
  plan::Problem problem;
  for (const cuda::DeviceProperties& gpu :
       {cuda::DeviceProperties{"A10", 86, 72, 99 << 10}, {"H100", 90, 132, 227 << 10}}) {
    for (const DType dtype : kDTypes) {
      problem.dtype = problem.k_dtype = dtype;
      for (problem.qk_dim = 1; problem.qk_dim < 600; problem.qk_dim += 13) {
        for (problem.v_dim = 0; problem.v_dim < 600; problem.v_dim += 16) {
          const cuda::BackwardShape shape =
              cuda::choose_backward(problem, dtype, with_tables, gpu, CudaKernel::automatic);
          ASSERT_EQ(shape.piped(), gpu.capability == 90 && dtype != DType::f32 &&
                                       std::max(problem.qk_dim, problem.v_dim) <= 128);
          for (const cuda::SweepShape& sweep : {shape.by_queries, shape.by_keys}) {
            ASSERT_LE(std::max(sweep.plain_bytes, sweep.piped_bytes), gpu.shared_bytes_per_block);
            ASSERT_TRUE(!shape.piped() || sweep.stages >= 2);
          }
        }
      }
    }
  }
}

TEST(BackwardShapes, CompileWithEveryKindOfTerm) {
  const ScoreMod mod = ScoreMod::parse("tanh(score * gain[h]) + dot(rows[h, q], rows[h, kv])",
                                       {Captured(Tensor::zeros(DType::f32, {2}), "gain"),
                                        Captured(Tensor::zeros(DType::bf16, {2, 99, 4}), "rows")});
  plan::Problem problem;
  problem.dtype = problem.k_dtype = DType::f16;
  problem.qk_dim = problem.v_dim = 32;
  problem.score_mod = mod;
  const expr::Derivative derivative = expr::differentiate(*problem.score_graph(), std::array{0, 1});
  ASSERT_EQ(derivative.terms.size(), 3);
  const std::vector<expr::Table> tables = expr::live_tables(derivative.graph);
  const expr::Box box = {{0, 1}, {0, 2}, {0, 99}, {0, 99}};
  cuda::Source source =
      cuda::backward_source(problem,
                            cuda::choose_backward(problem, DType::f16, derivative,
                                                  {"", 90, 1, 227 << 10}, CudaKernel::automatic),
                            derivative, 90,
                            {cuda::generate({cuda::ModKind::score, &derivative.graph, tables, box,
                                             DType::f16, &derivative})
                                     .text +
                                 cuda::generate({cuda::ModKind::mask}).text,
                             true});
  source.options = {"--ptxas-options=-v"};
  const std::string log = cuda::compile(source)->log();
  EXPECT_NE(log.find("key_gradients"), std::string::npos) << log;
  for (const char* word : {"warning", "serialized", "ignored"}) {
    EXPECT_EQ(log.find(word), std::string::npos) << log;
  }
}

}  // namespace
}  // namespace flexattn::test
