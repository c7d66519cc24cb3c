// Dropout on a real GPU. See gpu_test.cc.

#include <gtest/gtest.h>

#include "cuda/on_gpu.h"
#include "support/oracle.h"

namespace flexattn::test {
namespace {

// With Q = 0 and the identity for V, the output shows every pair's factor. The first two shapes
// have few enough rows for the decode kernel.
TEST(GpuDropout, DropsWhatTheCpuDrops) {
  on_gpu_targets([](const Execution& execution) {
    const auto zeros_of = [](const Tensor& tensor) {
      return tabulate(DType::f32, tensor.sizes(),
                      [&](const Dims& i) { return tensor.get(i) == 0; });
    };
    for (const auto& [group, q_len] : {std::pair<std::int64_t, int>(4, 1), {4, 3}, {1, 128}}) {
      Problem problem(DType::bf16, {2, 2 * group, 2, q_len, 128, 128},
                      {.q_offset = std::int64_t{1} << 33,
                       .kv_offset = (std::int64_t{1} << 32) - 50,
                       .head_offset = 5,
                       .dropout = 0.3,
                       .dropout_seed = 0xFEDCBA9876543210});
      fill(problem.q, 0);
      problem.v =
          tabulate(DType::bf16, problem.v.sizes(), [](const Dims& i) { return i[2] == i[3]; });
      EXPECT_TRUE(same_bits(zeros_of(run(problem, execution).out), zeros_of(run(problem, {}).out)));
    }
  });
}

TEST(GpuDropout, GoesWithHugeBiasesAndValuesThatAreNotFinite) {
  on_gpu_targets([](const Execution& execution) {
    Problem problem(
        DType::bf16, {2, 2, 1, 300, 300, 64},
        {.score_mod = ScoreMod::parse("where(kv == 70, -inf, where(q == 3, -1e9, score))"),
         .dropout = 0.4});
    problem.score_size.exact_from = 1e8;
    fill(problem.v.slice(2, 70, 71), kNan);
    EXPECT_TRUE(Oracle(problem).accepts(run(problem, execution)));
  });
}

TEST(Sanitized, DropoutInEveryTileShape) {
  on_gpu_targets([](const Execution& execution) {
    for (const auto& [dtype, shape] : {std::pair(DType::bf16, Shape{1, 2, 1, 150, 1100, 128}),
                                       {DType::f16, Shape{1, 2, 2, 1100, 150, 40}},
                                       {DType::bf16, Shape{2, 2, 1, 70, 141, 256}}}) {
      if (takes_turn()) {
        const Problem problem(dtype, shape, {.dropout = 0.2, .dropout_seed = 9});
        EXPECT_TRUE(Oracle(problem).accepts(run(problem, execution))) << problem.describe();
      }
    }
  });
}

}  // namespace
}  // namespace flexattn::test
