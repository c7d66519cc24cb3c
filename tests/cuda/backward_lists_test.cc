// The backward kernels' shapes, source and lists. It needs no GPU.

#include <gtest/gtest.h>

#include <map>
#include <tuple>

#include "cuda/backward_kernels.h"
#include "cuda/codegen.h"
#include "cuda/key_lists.h"
#include "expr/evaluate.h"
#include "plan/dense.h"
#include "support/problem.h"

namespace flexattn::test {
namespace {

namespace kernel = cuda::kernel;

// The checks of each (request, head, tile of queries, tile of keys).
using Tiles = std::multimap<std::tuple<int, int, int, int>, int>;

Tiles tiles_of(const cuda::WorkLists& lists) {
  Tiles tiles;
  for (const kernel::Work& work : lists.works) {
    const kernel::Band& band = lists.bands[work.band];
    for (int index = band.first_stretch; index < band.end_stretch; ++index) {
      const auto [begin, end, checks] = lists.stretches[index];
      for (int tile = begin; tile < end && checks != kernel::kHidden; ++tile) {
        tiles.insert({{work.request, work.head, band.token / kernel::kTileSide, tile}, checks});
      }
    }
  }
  return tiles;
}

Tiles tiles_of(const cuda::KeyWorkLists& lists, int group) {
  Tiles tiles;
  for (const kernel::KeyWork& work : lists.works) {
    for (int b = work.request; b < work.request + work.requests; ++b) {
      const kernel::KeyPlanes& planes = lists.planes[b];
      if (work.tile >= planes.tiles) {
        continue;
      }
      const int list = planes.first + work.kv_head * planes.head_step + work.tile;
      for (int index = lists.starts[list]; index < lists.starts[list + 1]; ++index) {
        const auto [begin, end, checks, head, heads] = lists.stretches[index];
        for (int at = begin * heads; at < end * heads; ++at) {
          tiles.insert(
              {{b, work.kv_head * group + head + at % heads, at / heads, work.tile}, checks});
        }
      }
    }
  }
  return tiles;
}

TEST(KeyLists, HoldTheTilesOfTheQueriesListsOnce) {
  for (const char* mask : {"q >= kv", "(q - kv < 200 * b) & (q > 130)", "kv // 128 % 3 == h % 3"}) {
    for (const std::int64_t q_len : {3, 333}) {
      const Problem call(
          DType::bf16, {4, 4, 2, q_len, 600, 1},
          {.mask_mod = MaskMod::parse(mask), .kv_lens = integers({600, 600, 0, 257})});
      plan::Problem problem;
      plan::describe_dense(call.q, call.k, call.v, call.options, problem);
      const cuda::WorkLists lists = cuda::list_work(problem, cuda::backward_tiling(1 << 20));
      // Even on a GPU so small that the forward pass would mark tiles.
      EXPECT_TRUE(cuda::list_work(problem, cuda::backward_tiling(1)).marks.empty());
      for (const bool shared : {false, true}) {
        const cuda::KeyWorkLists by_keys = cuda::list_key_work(problem, lists, {600, shared});
        EXPECT_EQ(by_keys.works.size(), (shared ? 1 : 4) * 2 * 10);
        EXPECT_TRUE(tiles_of(by_keys, 2) == tiles_of(lists)) << mask << ", " << q_len;
      }
    }
  }
}

TEST(BackwardShapes, FitTheSmallestGpu) {
  const cuda::DeviceProperties gpu = {"A10", 86, 72, 99 << 10};
  expr::Derivative with_tables;
  with_tables.terms.resize(1);
  plan::Problem problem;
  for (const DType dtype : kDTypes) {
    problem.dtype = problem.k_dtype = dtype;
    for (problem.qk_dim = 1; problem.qk_dim < 600; problem.qk_dim += 13) {
      for (problem.v_dim = 0; problem.v_dim < 600; problem.v_dim += 16) {
        ASSERT_LE(cuda::choose_backward(problem, dtype, with_tables, gpu, CudaKernel::automatic)
                      .query_shared_bytes(),
                  gpu.shared_bytes_per_block);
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
  for (const char* word : {"warning", "serialized"}) {
    EXPECT_EQ(log.find(word), std::string::npos) << log;
  }
}

}  // namespace
}  // namespace flexattn::test
