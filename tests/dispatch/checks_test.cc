// The checks at the front of a dense call.

#include <gtest/gtest.h>

#include "core/check.h"
#include "support/errors.h"
#include "support/oracle.h"

namespace flexattn::test {
namespace {

// A valid call, for a test to spoil.
struct Call : AttentionOptions {
  Tensor q = random_tensor(DType::bf16, {2, 6, 2, 8}, 1);
  Tensor k = random_tensor(DType::bf16, {2, 3, 5, 8}, 2);
  Tensor v = random_tensor(DType::bf16, {2, 3, 5, 8}, 3);
  Tensor out = poisoned(DType::bf16, {2, 6, 2, 8});

  explicit Call(const Execution& where) {
    lse = poisoned(DType::f32, {2, 6, 2});
    max_scores = poisoned(DType::f32, {2, 6, 2});
    execution = where;
  }
};

Tensor zeros(const Dims& sizes, DType dtype = DType::bf16) { return Tensor::zeros(dtype, sizes); }

BlockMask causal(const BlockMaskOptions& options) {
  return BlockMask::create(masks::causal(), options);
}

struct Mistake {
  std::vector<std::string> shown;
  std::function<void(Call&)> make;
};

std::vector<Mistake> mistakes_in_tensors() {
  return {
      {{"q"}, [](Call& c) { c.q = {}; }},
      {{"out"}, [](Call& c) { c.out = {}; }},
      {{"[6, 2, 8]"}, [](Call& c) { c.q = c.q.select(0, 0); }},
      {{"[1, 2, 3, 5, 8]"}, [](Call& c) { c.v = c.v.unsqueeze(0); }},
      {{"k must be", "f64"}, [](Call& c) { c.k = c.k.to(DType::f64); }},
      {{"v_scales"},
       [](Call& c) {
         c.k = c.v = c.v.to(DType::i8);
         c.k_scales = zeros({2, 3, 5}, DType::f32);
       }},
      {{"f16"}, [](Call& c) { c.out = c.out.to(DType::f16); }},
      {{"i16"}, [](Call& c) { c.q = c.k = c.v = c.q.to(DType::i16); }},
      {{"5", "6"}, [](Call& c) { c.v = zeros({2, 3, 6, 8}); }},
      {{"8", "9"}, [](Call& c) { c.k = zeros({2, 3, 5, 9}); }},
      {{"6", "4"}, [](Call& c) { c.k = c.v = zeros({2, 4, 5, 8}); }},
      {{"6", "0"}, [](Call& c) { c.k = c.v = zeros({2, 0, 5, 8}); }},
      {{"3", "1"}, [](Call& c) { c.v = zeros({2, 1, 5, 8}); }},
      {{"2", "7"}, [](Call& c) { c.k = c.v = zeros({7, 3, 5, 8}); }},
      {{"9", "7"},
       [](Call& c) {
         c.q = c.out = zeros({2, 9, 0, 8});
         c.k = c.v = zeros({2, 7, 5, 8});
         c.lse = c.max_scores = {};
       }},
      {{"[2, 6, 2, 7]"}, [](Call& c) { c.out = c.out.slice(3, 0, 7); }},
      {{"lse", "[2, 6, 1]"}, [](Call& c) { c.lse = c.lse.slice(2, 0, 1); }},
      {{"lse", "bf16"}, [](Call& c) { c.lse = zeros({2, 6, 2}); }},
      {{"max_scores", "[6, 2]"}, [](Call& c) { c.max_scores = c.max_scores.select(0, 0); }},
      {{"sinks", "3"}, [](Call& c) { c.sinks = zeros({3}); }},
      {{"sinks", "i32"}, [](Call& c) { c.sinks = zeros({6}, DType::i32); }},
      {{"const"}, [](Call& c) { c.out = Tensor(c.out.data(), DType::bf16, c.out.sizes()); }},
      {{"const"}, [](Call& c) { c.lse = Tensor(c.lse.data(), DType::f32, c.lse.sizes()); }},
      {{"overlap"}, [](Call& c) { c.out = c.q; }},
      {{"overlap"},
       [](Call& c) { c.v = c.out.slice(1, 0, 3).slice(2, 1, 2).expand({2, 3, 5, 8}); }},
      {{"overlap"}, [](Call& c) { c.out = c.out.slice(0, 0, 1).expand({2, 6, 2, 8}); }},
      {{"overlap"}, [](Call& c) { c.max_scores = c.lse; }},
      {{"overlap"}, [](Call& c) { c.sinks = c.lse.select(0, 0).select(1, 0); }},
      {{"scale", "nan"}, [](Call& c) { c.scale = kNan; }},
  };
}

std::vector<Mistake> mistakes_in_options() {
  return {
      {{"kv_lens", "-1"}, [](Call& c) { c.kv_lens = integers({5, -1}); }},
      {{"kv_lens", "6", "5"}, [](Call& c) { c.kv_lens = integers({5, 6}); }},
      {{"kv_lens", "4294967297"}, [](Call& c) { c.kv_lens = std::vector{5L, (1L << 32) + 1}; }},
      {{"kv_lens", "3"}, [](Call& c) { c.kv_lens = integers({1, 1, 1}); }},
      {{"kv_lens", "f32"}, [](Call& c) { c.kv_lens = zeros({2}, DType::f32); }},
      {{"q_offsets", "3"}, [](Call& c) { c.q_offsets = integers({1, 1, 1}); }},
      {{"-3"}, [](Call& c) { c.execution.threads = -3; }},
      {{"mask"},
       [](Call& c) {
         c.mask_mod = masks::causal();
         c.block_mask = causal({{}, {}, 2, 5});
       }},
      {{"128", "256", "2", "5"}, [](Call& c) { c.block_mask = causal({{}, {}, 128, 256}); }},
      {{"4", "5"}, [](Call& c) { c.block_mask = causal({{}, {}, 2, 4}); }},
      {{"7", "2"}, [](Call& c) { c.block_mask = causal({7, {}, 2, 5}); }},
      {{"3", "6"}, [](Call& c) { c.block_mask = causal({{}, 3, 2, 5}); }},
      {{"40"},
       [](Call& c) {
         c.block_mask = causal({{}, {}, 40, 5});
         c.q_offsets = integers({0, 39});
       }},
      {{"-1"},
       [](Call& c) {
         c.block_mask = causal({{}, {}, 40, 5});
         c.q_offset = -1;
       }},
      {{"40"},
       [](Call& c) {
         c.block_mask = causal({{}, {}, 2, 40});
         c.kv_offset = 36;
       }},
      {{"8"},
       [](Call& c) {
         c.block_mask = causal({{}, 8, 2, 5});
         c.head_offset = 3;
       }},
  };
}

void expect_refusals(ErrorCode code, const std::vector<Mistake>& mistakes) {
  for (const Target& target : {targets().front(), reference()}) {
    for (std::size_t i = 0; i < mistakes.size(); ++i) {
      SCOPED_TRACE(concat("mistake ", i, " on ", target.name));
      const Call valid(target.execution);
      Call call = valid;
      mistakes[i].make(call);
      EXPECT_TRUE(fails_with(code, mistakes[i].shown,
                             [&] { attention(call.q, call.k, call.v, call.out, call); }));
      EXPECT_TRUE(Outputs(valid.out, valid.lse, valid.max_scores).untouched());
      attention(valid.q, valid.k, valid.v, valid.out, valid);
      EXPECT_TRUE(is_all(valid.out, 0, 10));
    }
  }
}

TEST(Checks, RefuseWrongTensorsBeforeAnyWrite) {
  expect_refusals(ErrorCode::invalid_argument, mistakes_in_tensors());
}

TEST(Checks, RefuseWrongOptionsBeforeAnyWrite) {
  expect_refusals(ErrorCode::invalid_argument, mistakes_in_options());
}

TEST(Checks, RefusePositionsThatCouldOverflow) {
  const std::string most = std::to_string(INT64_MAX);
  expect_refusals(ErrorCode::limit_exceeded,
                  {{{most}, [](Call& c) { c.q_offset = INT64_MAX; }},
                   {{most}, [](Call& c) { c.q_offsets = std::vector{0L, INT64_MAX}; }},
                   {{most}, [](Call& c) { c.head_offset = INT64_MAX; }},
                   {{std::to_string(INT64_MIN)}, [](Call& c) { c.kv_offset = INT64_MIN; }}});
}

TEST(Checks, RefuseTensorsOnDifferentDevices) {
  expect_refusals(ErrorCode::invalid_argument, {{{"cuda:1", "cpu"}, [](Call& c) {
                                                   c.k =
                                                       Tensor(c.k.data(), DType::bf16, c.k.sizes(),
                                                              {.device = {DeviceType::cuda, 1}});
                                                 }}});
}

TEST(Checks, RefuseARunThatDoesNotFitItsPlan) {
  const Captured slopes(zeros({2}, DType::f32), "slopes");
  const Captured stranger(zeros({2}, DType::f32), "stranger");
  const Problem problem(DType::bf16, {1, 2, 1, 3, 5}, {.score_mod = scores::alibi(slopes)});
  const Plan plan = make_plan(problem, targets().front().execution);
  const Outputs outputs(problem);
  const auto refused = [&](const std::string& shown, const Tensor& kv, const RunOptions& options) {
    return is_refused({shown}, [&] { plan.run(problem.q, kv, kv, outputs.out, options); });
  };
  EXPECT_TRUE(refused("[1, 1, 6, 16]", zeros({1, 1, 6, 16}), {}));
  EXPECT_TRUE(refused("f32", problem.k.to(DType::f32), {}));
  EXPECT_TRUE(refused("sinks", problem.k, {.sinks = zeros({3})}));
  EXPECT_TRUE(refused("lse", problem.k, {.lse = zeros({1, 2, 4}, DType::f32)}));
  EXPECT_TRUE(refused("[3]", problem.k, {.captures = {{{slopes, zeros({3}, DType::f32)}}}}));
  EXPECT_TRUE(refused("bf16", problem.k, {.captures = {{{slopes, zeros({2})}}}}));
  EXPECT_TRUE(refused("stranger", problem.k, {.captures = {{{stranger, slopes.values()}}}}));
  std::vector<std::byte> small(plan.workspace_bytes() - 1);
  EXPECT_TRUE(refused(std::to_string(small.size()), problem.k, {.workspace = small}));
  std::vector<std::byte> shared(plan.workspace_bytes());
  const Tensor inside(static_cast<void*>(shared.data()), DType::bf16, problem.k.sizes());
  EXPECT_TRUE(refused("workspace", inside, {.workspace = shared}));
  EXPECT_TRUE(outputs.untouched());
  EXPECT_TRUE(Oracle(problem).accepts(run(plan, problem)));
}

}  // namespace
}  // namespace flexattn::test
