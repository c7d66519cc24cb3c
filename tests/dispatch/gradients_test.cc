// The backward pass of every target, against the float64 reference and known values.

#include "support/gradients.h"

#include <gtest/gtest.h>

#include <cmath>

#include "core/check.h"
#include "support/errors.h"
#include "support/oracle.h"
#include "support/pools.h"
#include "support/random_problem.h"
#include "support/ready_made.h"

namespace flexattn::test {
namespace {

void check_every_block_size(const Shape& shape, const std::vector<Variant>& variants) {
  for (const DType dtype : kDTypes) {
    Problem problem(dtype, shape);
    for (const Variant& variant : variants) {
      if (!takes_turn()) {
        continue;
      }
      SCOPED_TRACE(variant.name);
      problem.options = {.score_mod = variant.score, .mask_mod = variant.mask};
      const GradientOracle oracle(problem, Loss(problem));
      EXPECT_TRUE(oracle.accepts_every_target(problem));
      for (const auto& [q_block, kv_block] :
           {std::pair(128, 128), {256, 256}, {128, 256}, {256, 128}, {100, 37}}) {
        problem.options = {
            .score_mod = variant.score,
            .block_mask = BlockMask::create(variant.mask, {shape.batch, shape.heads, shape.q_len,
                                                           shape.kv_len, q_block, kv_block})};
        EXPECT_TRUE(oracle.accepts_every_target(problem));
      }
    }
  }
}

TEST(Gradients, ReadyMadeMasks) {
  const Shape shape = {.batch = 2, .q_len = 283, .kv_len = 301, .qk_dim = 8};
  check_every_block_size(shape, ready_made_masks(shape));
}

TEST(Gradients, ReadyMadeScores) {
  const Shape shape = {.heads = 2, .q_len = 283, .kv_len = 301, .qk_dim = 8};
  check_every_block_size(shape, ready_made_scores(shape));
}

TEST(Gradients, RandomProblems) {
  const std::int64_t first = setting("FLEXATTN_TEST_SEED", 0);
  for (std::int64_t seed = first; seed < first + setting("FLEXATTN_TEST_PROBLEMS", 60); ++seed) {
    SCOPED_TRACE(concat("FLEXATTN_TEST_SEED=", seed));
    if (!takes_turn()) {
      continue;
    }
    const Problem problem = random_problem(seed);
    EXPECT_TRUE(GradientOracle(problem, Loss(problem, seed % 2 == 0)).accepts_every_target(problem))
        << to_string(problem.options.score_mod);
  }
}

// Float32 rounds the square root to 1, which ties in `min`, and float64 does not.
TEST(Gradients, AKinkThatOnlyRoundingReaches) {
  Problem problem(DType::f32, {.q_len = 1, .kv_len = 4, .qk_dim = 1},
                  {.score_mod = ScoreMod::parse("min(sqrt(score * score + 1), 1)"), .scale = 2e-4});
  fill(problem.q, 1);
  fill(problem.k, 1);
  problem.score_size.for_any_input = true;
  EXPECT_TRUE(gradients_match_reference(problem));
}

TEST(Gradients, TileEdgesAndHeadSizes) {
  std::int64_t round = 0;
  for (const std::int64_t dim : {1, 7, 24, 32, 40, 64, 80, 96, 130, 512}) {
    for (const DType dtype : kDTypes) {
      ++round;
      if (!takes_turn()) {
        continue;
      }
      const Shape shape = {.q_len = 1 + round * 23 % 70,
                           .kv_len = (round % 2 == 0 ? 122 : 1) + round % 13,
                           .qk_dim = dim,
                           .v_dim = 1 + round * 37 % 101};
      EXPECT_TRUE(gradients_match_reference(Problem(dtype, shape)));
    }
  }
}

// The bound on each element allows for the worst case, in which no errors cancel.
TEST(Gradients, TypicalErrorsAreAFewRoundings) {
  for (const DType dtype : kDTypes) {
    const Problem problem(dtype, {1, 2, 1, 200, 200, 64}, {.mask_mod = masks::causal()});
    const Loss loss(problem);
    const GradientOracle oracle(problem, loss);
    for (const Target& target : targets()) {
      for (const auto& [name, gradient] : differentiate(problem, loss, target.execution)) {
        EXPECT_LT(relative_error(gradient, oracle.expected().at(name)),
                  dtype == DType::f32 ? 1e-5 : 1.5 * unit_roundoff(dtype))
            << name << " in " << to_string(dtype) << " on " << target.name;
      }
    }
  }
}

// Each way in which an entry can vary over a tile. Every table ends at a guard page, as does its
// gradient.
std::vector<ScoreMod> learnable_mods(const Shape& s) {
  std::uint64_t seed = 0;
  const auto table = [&](const char* name, const Dims& sizes, DType dtype = DType::f32) {
    return Captured(random_tensor(dtype, sizes, ++seed, 0.5), name);
  };
  const std::vector<Captured> tables = {table("one", {}),
                                        table("slopes", {s.heads}),
                                        table("by_q", {s.q_len}),
                                        table("by_kv", {s.batch, s.kv_len}, DType::bf16),
                                        table("relative", {s.heads, s.q_len + s.kv_len - 1}),
                                        table("dense", {s.q_len, s.kv_len}, DType::f16),
                                        table("few", {5}, DType::f64),
                                        table("left", {s.heads, s.q_len, 3}),
                                        table("right", {s.kv_len, 3}, DType::bf16)};
  std::vector<ScoreMod> mods;
  for (const char* text :
       {"score * one + slopes[h] * (kv - q) / 64", "score * by_q[q] + by_kv[b, kv]",
        "score + relative[h, kv - q]", "2 * tanh((score + dense[q, kv]) / 2)",
        "score + few[(q * kv) % 5] * few[-1 - kv % 2]", "score + dot(left[h, q], right[kv])",
        "score * dot(right[(q + 2 * kv) % 7], right[kv])", "where(kv < 3, score + few[kv], score)",
        "dense[q, kv]",
        "score * stop_gradient(tanh(score) * one) + (few[q % 5] - few[kv % 5]) ** 2"}) {
    mods.push_back(ScoreMod::parse(text, tables));
  }
  return mods;
}

TEST(Gradients, OfCapturedTables) {
  const Shape shape = {2, 2, 1, 131, 150, 8};
  std::size_t round = 0;
  for (const ScoreMod& mod : learnable_mods(shape)) {
    for (const MaskMod& mask : {MaskMod(), MaskMod::parse("(kv <= q + 9) & (kv // 16 % 3 != 1)")}) {
      const Problem problem(kDTypes[round++ % 3], shape, {.score_mod = mod, .mask_mod = mask});
      if (takes_turn()) {
        EXPECT_TRUE(gradients_match_reference(problem)) << to_string(mod);
      }
    }
  }
}

// Long enough for several strips of queries and chunks of keys.
TEST(Gradients, BitsDoNotDependOnTheThreads) {
  for (const bool shared : {false, true}) {
    const Shape shape = {2, 2, 1, 650, 700, 4, 4, shared};
    const std::vector<ScoreMod> mods = learnable_mods(shape);
    for (const ScoreMod& mod : {ScoreMod(), mods[0], mods[3]}) {
      const Problem problem(shared ? DType::bf16 : DType::f32, shape,
                            {.score_mod = mod,
                             .mask_mod = masks::window(300, 50),
                             .sinks = random_tensor(DType::f32, {2}, 1),
                             .kv_lens = integers({700, 393})});
      const Loss loss(problem);
      const GradientOracle oracle(problem, loss);
      for (const Target& target : cpu_targets()) {
        Execution execution = target.execution;
        execution.threads = 1;
        const NamedGradients alone = differentiate(problem, loss, execution);
        EXPECT_TRUE(oracle.accepts(alone)) << target.name;
        SerialPool many(29);
        SpawningPool three(3);
        for (ThreadPool* pool : std::initializer_list<ThreadPool*>{&many, &three}) {
          execution.threads = 0;
          execution.pool = pool;
          EXPECT_TRUE(same_bits(differentiate(problem, loss, execution), alone)) << target.name;
        }
      }
    }
  }
}

TEST(Gradients, OnlyOneOfKAndVIsBroadcast) {
  for (Tensor Problem::* input : {&Problem::k, &Problem::v}) {
    Problem problem(DType::f32, {3, 2, 2, 20, 140});
    problem.*input = (problem.*input).slice(0, 0, 1);
    EXPECT_TRUE(gradients_match_reference(problem));
  }
}

// With Q = 0, each of 4 keys has weight 1/4.
TEST(Gradients, KnownValues) {
  on_every_target([](DType dtype, const Execution& execution) {
    const Captured bias(Tensor::zeros(DType::f32, {2}), "bias");
    const Problem problem =
        mean_position(dtype, {.q_len = 2, .kv_len = 4, .qk_dim = 1},
                      {.score_mod = ScoreMod::parse("score + bias[kv // 2]", {bias})});
    Loss loss(problem, false);
    loss.d_out = Tensor(std::vector<float>{1}).expand(loss.d_out.sizes());
    const NamedGradients found = differentiate(problem, loss, execution);
    const double tolerance = 4 * unit_roundoff(dtype) + 1e-6;
    EXPECT_TRUE(is_all(found.at("v"), 0.5, tolerance));
    EXPECT_TRUE(is_all(found.at("k"), 0));
    // Two queries, each giving key j (j - 1.5) / 4.
    EXPECT_NEAR(found.at("table bias").get({0}), -1, tolerance);
    EXPECT_NEAR(found.at("table bias").get({1}), 1, tolerance);
  });
}

TEST(Gradients, EmptyRowsAndUnusedKeysGiveZerosWhateverTheyHold) {
  const Captured gate(random_tensor(DType::f32, {30}, 1), "gate");
  for (const bool sinks : {false, true}) {
    for (const DType dtype : kDTypes) {
      Problem problem(
          dtype, {1, 1, 1, 30, 40},
          {.score_mod = ScoreMod::parse("where(q == 20, -inf, score * gate[q])", {gate}),
           .mask_mod = MaskMod::parse("q >= 3"),
           .sinks = sinks ? random_tensor(DType::f32, {1}, 2) : Tensor(),
           .kv_lens = integers({35})});
      const Loss loss(problem);
      const GradientOracle oracle(problem, loss);
      fill(problem.q.slice(2, 0, 3), kNan);
      fill(problem.k.slice(2, 35, 40), kNan);
      fill(problem.v.slice(2, 35, 40), kNan);
      fill(loss.d_out.slice(2, 0, 3), kNan);
      if (!sinks) {
        fill(loss.d_lse.slice(2, 20, 21), kNan);
      }
      for (const Target& target : targets()) {
        const NamedGradients found = differentiate(problem, loss, target.execution);
        EXPECT_TRUE(oracle.accepts(found)) << target.name;
        EXPECT_TRUE(is_all(found.at("q").slice(2, 0, 3), 0));
        EXPECT_TRUE(is_all(found.at("q").slice(2, 20, 21), 0));
        EXPECT_TRUE(is_all(found.at("k").slice(2, 35, 40), 0));
        EXPECT_TRUE(is_all(found.at("v").slice(2, 35, 40), 0));
      }
    }
  }
}

TEST(Gradients, NanIsNotEmptiness) {
  on_every_target([](DType dtype, const Execution& execution) {
    const Problem problem(dtype, {1, 1, 1, 3, 5});
    fill(problem.q.slice(2, 1, 2), kNan);
    const NamedGradients found = differentiate(problem, Loss(problem), execution);
    EXPECT_TRUE(is_all(found.at("q").slice(2, 1, 2), kNan));
    EXPECT_TRUE(is_all(found.at("q").slice(2, 2, 3), 0, 100));
    EXPECT_TRUE(is_all(found.at("v"), kNan));
  });
}

TEST(Gradients, EmptyTensors) {
  on_every_target([](DType dtype, const Execution& execution) {
    const Captured slopes(random_tensor(DType::f32, {2}, 1));
    for (const Shape& shape :
         {Shape{1, 2, 1, 0, 5}, Shape{1, 2, 1, 5, 0}, Shape{0, 2, 1, 5, 5, 4, 4, true},
          Shape{0, 2, 1, 5, 5}, Shape{1, 0, 1, 5, 5}, Shape{1, 2, 1, 5, 5, 4, 0}}) {
      const Problem problem(dtype, shape, {.score_mod = scores::alibi(slopes)});
      for (const auto& [name, gradient] : differentiate(problem, Loss(problem, false), execution)) {
        EXPECT_TRUE(gradient.numel() == 0 || is_all(gradient, 0))
            << name << " of " << problem.describe();
      }
    }
  });
}

TEST(Gradients, EachCanBeAskedForAlone) {
  const Problem problem(DType::bf16, {1, 2, 1, 40, 50}, {.mask_mod = masks::causal()});
  const Loss loss(problem);
  const GradientOracle oracle(problem, loss);
  for (const Target& target : targets()) {
    const Outputs outputs = run(problem, target.execution);
    AttentionOptions options = problem.options;
    options.lse = outputs.lse;
    options.execution = target.execution;
    const Gradients all = make_gradients(problem, loss);
    for (Tensor Gradients::* wanted : {&Gradients::q, &Gradients::k, &Gradients::v}) {
      Gradients one{loss.d_out, loss.d_lse};
      one.*wanted = all.*wanted;
      attention_backward(problem.q, problem.k, problem.v, outputs.out, one, options);
    }
    EXPECT_TRUE(oracle.accepts(take_gradients(all))) << target.name;
  }
}

// Each request of a packed batch, with its window, is a dense problem of its own.
TEST(Gradients, PackedBatches) {
  const std::vector<std::int64_t> q_starts = {0, 150, 150, 153, 190};
  const std::vector<std::int64_t> kv_starts = {0, 150, 155, 355, 392};
  const Problem all(DType::bf16, {1, 4, 2, 190, 392});
  const Loss loss(all);
  const RaggedBatch batch{.q_starts = q_starts, .kv_starts = kv_starts, .window = 60};
  const KeyValues kv{as_ragged(all.k), as_ragged(all.v)};
  for (const Target& target : targets()) {
    const Outputs outputs(all);
    const Gradients dense = make_gradients(all, loss);
    const AttentionOptions options{.score_mod = scores::softcap(3),
                                   .mask_mod = masks::causal(),
                                   .lse = as_ragged(outputs.lse),
                                   .execution = target.execution};
    attention(as_ragged(all.q), kv, as_ragged(outputs.out), batch, options);
    attention_backward(as_ragged(all.q), kv, as_ragged(outputs.out), batch,
                       {as_ragged(dense.out), as_ragged(dense.lse), as_ragged(dense.q),
                        as_ragged(dense.k), as_ragged(dense.v)},
                       options);
    for (std::size_t b = 0; b + 1 < q_starts.size(); ++b) {
      const auto queries = [&](const Tensor& t) {
        return t.slice(2, q_starts[b], q_starts[b + 1]);
      };
      const auto keys = [&](const Tensor& t) { return t.slice(2, kv_starts[b], kv_starts[b + 1]); };
      Problem one = all;
      one.q = queries(all.q);
      one.k = keys(all.k);
      one.v = keys(all.v);
      one.options = {.score_mod = options.score_mod,
                     .mask_mod = masks::sliding_window(60),
                     .q_offset = one.k.size(2) - one.q.size(2)};
      Loss part = loss;
      part.d_out = queries(loss.d_out);
      part.d_lse = queries(loss.d_lse);
      EXPECT_TRUE(GradientOracle(one, part).accepts(
          {{"q", queries(dense.q)}, {"k", keys(dense.k)}, {"v", keys(dense.v)}}))
          << "request " << b << " on " << target.name;
    }
  }
}

TEST(Gradients, BadInputIsRefusedBeforeAnyWrite) {
  const Captured bias(random_tensor(DType::f32, {6}, 1), "bias");
  const Captured index(integers({0, 1, 2, 3, 4, 5}), "index");
  const Problem problem(DType::bf16, {1, 2, 1, 5, 6},
                        {.score_mod = ScoreMod::parse("score + bias[index[kv]]", {bias, index})});
  const Outputs outputs = run(problem, {});
  const Gradients good = make_gradients(problem, Loss(problem));
  const Tensor six = Tensor::empty(DType::f32, {6});
  using Change = std::function<void(Gradients&, AttentionOptions&)>;
  const std::pair<Change, std::vector<std::string>> cases[] = {
      {[](auto&, auto& options) { options.lse = {}; }, {"options.lse"}},
      {[](auto& g, auto&) { g.out = {}; }, {"gradients.out", "not defined"}},
      {[](auto& g, auto&) { g.out = g.out.to(DType::f32); }, {"gradients.out", "bf16"}},
      {[](auto& g, auto&) { g.lse = g.lse.slice(2, 0, 4); }, {"gradients.lse", "[1, 2, 4]"}},
      {[](auto& g, auto&) { g.k = g.k.slice(2, 0, 5); }, {"gradients.k", "[1, 1, 6, 16]"}},
      {[](auto& g, auto&) { g.v = g.v.to(DType::f16); }, {"gradients.v", "f16"}},
      {[](auto& g, auto&) { g.v = g.k; }, {"gradients.k overlaps gradients.v"}},
      {[](auto& g, auto&) { g.q = g.out; }, {"gradients.q overlaps gradients.out"}},
      {[&](auto& g, auto&) { g.sinks = six; }, {"no sinks"}},
      {[&](auto& g, auto&) { g.captures[0].gradient = bias.values(); }, {"overlaps bias"}},
      {[&](auto& g, auto&) { g.captures[0].gradient = six.slice(0, 0, 5); }, {"'bias'", "[5]"}},
      {[&](auto& g, auto&) { g.captures.push_back({bias, six}); }, {"'bias'", "twice"}},
      {[&](auto& g, auto&) { g.captures.push_back({index, six}); }, {"'index'", "i32"}},
      {[&](auto& g, auto&) { g.captures.push_back({Captured(six, "other"), six}); },
       {"'other'", "does not capture"}}};
  for (const auto& [change, words] : cases) {
    Gradients gradients = good;
    AttentionOptions options = problem.options;
    options.lse = outputs.lse;
    change(gradients, options);
    EXPECT_TRUE(is_refused(words, [&] {
      attention_backward(problem.q, problem.k, problem.v, outputs.out, gradients, options);
    }));
    EXPECT_TRUE(is_poisoned(good.q) && is_poisoned(good.k) &&
                is_poisoned(good.captures[0].gradient));
  }

  const RaggedBatch paged{.q_starts = integers({0, 5}),
                          .kv_lens = integers({6}),
                          .page_table = integers({0}).unsqueeze(0)};
  const Tensor q = as_ragged(problem.q);
  EXPECT_TRUE(fails_with(ErrorCode::unsupported, {"paged"},
                         [&] { attention_backward(q, {problem.k, problem.v}, q, paged, {}, {}); }));
}

TEST(Gradients, AFaultNamesItsTable) {
  on_every_target([](DType dtype, const Execution& execution) {
    const Problem problem(dtype, {1, 1, 1, 5, 6});
    const Outputs outputs = run(problem, execution);
    const Captured bias(random_tensor(DType::f32, {5}, 1), "bias");
    Gradients gradients = make_gradients(problem, Loss(problem));
    gradients.captures = {{bias, poisoned(DType::f32, {5})}};
    EXPECT_TRUE(fails_with(ErrorCode::mod_fault, {"'bias'"}, [&] {
      attention_backward(problem.q, problem.k, problem.v, outputs.out, gradients,
                         {.score_mod = ScoreMod::parse("score + bias[kv]", {bias}),
                          .lse = outputs.lse,
                          .execution = execution});
    }));
  });
}

}  // namespace
}  // namespace flexattn::test
