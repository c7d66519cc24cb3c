// The choice of GEMM provider, and what oneDNN must keep to beyond the attention suite.

#include "cpu/engines/provider.h"

#include <gtest/gtest.h>
#include <omp.h>

#include <filesystem>
#include <thread>

#include "cpu/engines/onednn_matmul.h"
#include "support/errors.h"
#include "support/oracle.h"
#include "support/pools.h"

namespace flexattn::test {
namespace {

using enum GemmProvider;
using cpu::choose_provider;

TEST(Provider, IsOnednnOnlyWhereItIsAskedFor) {
  EXPECT_EQ(choose_provider(automatic, {true, nullptr}), builtin);
  EXPECT_EQ(choose_provider(automatic, {true, ""}), builtin);
  EXPECT_EQ(choose_provider(automatic, {true, "builtin"}), builtin);
  EXPECT_EQ(choose_provider(automatic, {true, "oneDNN"}), onednn);
  EXPECT_EQ(choose_provider(builtin, {true, "onednn"}), builtin);
  EXPECT_EQ(choose_provider(onednn, {true, "builtin"}), onednn);
}

TEST(Provider, RefusesWhatItCannotGive) {
  const auto choose = [](GemmProvider wanted, bool built, const char* variable) {
    return [=] { choose_provider(wanted, {built, variable}); };
  };
  EXPECT_TRUE(is_refused({"FLEXATTN_GEMM", "'mkl'"}, choose(automatic, true, "mkl")));
  EXPECT_TRUE(is_refused({"provider number 7"}, choose(std::bit_cast<GemmProvider>(7), true, "")));
  EXPECT_TRUE(fails_with(ErrorCode::unsupported, {"built without"}, choose(onednn, false, "")));
  EXPECT_TRUE(fails_with(ErrorCode::unsupported, {"FLEXATTN_GEMM", "built without"},
                         choose(automatic, false, "onednn")));
}

TEST(Provider, TheListIsWhatRuns) {
  const Problem problem(DType::bf16, {.q_len = 70, .kv_len = 70});
  const std::vector<GemmProvider> listed = system_info().gemm_providers;
  const auto uses = [&](GemmProvider wanted, GemmProvider provider) {
    const std::string text = make_plan(problem, {.gemm = wanted}).explain();
    return text.find("gemm: " + std::string(to_string(provider))) != std::string::npos;
  };
  ASSERT_EQ(listed.size(), cpu::onednn::available() ? 2U : 1U);
  EXPECT_TRUE(uses(automatic, listed.front()));
  for (const GemmProvider provider : listed) {
    EXPECT_TRUE(uses(provider, provider));
  }
  if (listed.size() == 1) {
    EXPECT_TRUE(
        fails_with(ErrorCode::unsupported, {"built without"}, [&] { uses(onednn, onednn); }));
  }
}

// AMX's and oneDNN's products span whole steps of keys, and so cover keys that the vector kernels
// skip.
TEST(Provider, KeysBetweenVisibleOnesMayHoldNan) {
  const MaskMod mask([](auto, auto, auto, auto kv) { return kv % 24 >= 8 && kv % 24 < 16; });
  for (const DType dtype : kDTypes) {
    Problem problem(dtype, {.q_len = 70, .kv_len = 205, .qk_dim = 70, .v_dim = 19},
                    {.mask_mod = mask});
    const Oracle oracle(problem);
    for (std::int64_t key = 0; key < 205; key += 8) {
      if (key % 24 != 8) {
        fill(problem.k.slice(2, key, key + 8), kNan);
        fill(problem.v.slice(2, key, key + 8), kNan);
      }
    }
    EXPECT_TRUE(oracle.accepts_every_target(problem));
  }
}

std::int64_t threads_in_process() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
}

// A new thread has no OpenMP team yet, and one that it started would live as long as it does.
TEST(Provider, StaysOnTheCallersPoolAndKeepsItsOpenMpSetting) {
  const Problem problem(DType::f32, {.q_len = 100, .kv_len = 256, .qk_dim = 64, .v_dim = 512});
  for (const GemmProvider provider : system_info().gemm_providers) {
    std::thread([&] {
      omp_set_num_threads(5);
      const std::int64_t before = threads_in_process();
      SerialPool pool(3);
      const Execution execution{.pool = &pool, .gemm = provider};
      run(problem, execution);
      EXPECT_LE(threads_in_process(), before);
      EXPECT_EQ(omp_get_max_threads(), 5);
    }).join();
  }
}

}  // namespace
}  // namespace flexattn::test
