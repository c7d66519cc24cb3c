// The C API's conventions, attention, gradients and plans.

#include <cmath>
#include <cstddef>
#include <cstring>
#include <functional>
#include <stdexcept>

#include "capi/helpers.h"
#include "support/allocations.h"
#include "support/gradients.h"

namespace flexattn::test {
namespace {

TEST(CApi, DenseAttentionTakesEveryOption) {
  const Tensor slopes = random_tensor(DType::f32, {7}, 1, 0.1);
  const flexattn_capture capture{"slopes", View(slopes)};
  const char* const score_text = "score + slopes[h] * (kv - q)";
  CScoreMod score;
  CMaskMod mask;
  OK(flexattn_score_mod_parse, score_text, &capture, 1, score.reset());
  OK(flexattn_mask_mod_parse, "q >= kv", nullptr, 0, mask.reset());
  for (const DType dtype : kDTypes) {
    Problem p(dtype, kShape,
              {.score_mod = ScoreMod::parse(score_text, {Captured(slopes, "slopes")}),
               .mask_mod = masks::causal(),
               .scale = 0.3,
               .sinks = random_tensor(DType::f32, {4}, 2),
               .q_offset = 40,
               .q_offsets = integers({0, 9}),
               .kv_offset = 5,
               .head_offset = 3,
               .kv_lens = integers({150, 77})});
    p.k = random_tensor(dtype, {2, 150, 2, 16}, 3).transpose(1, 2);
    const Outputs outputs(p);
    Options options = writing(outputs);
    options.score_mod = score;
    options.mask_mod = mask;
    options.scale = 0.3;
    options.sinks = View(p.options.sinks);
    options.q_offset = 40;
    options.q_offsets = View(p.options.q_offsets);
    options.kv_offset = 5;
    options.head_offset = 3;
    options.kv_lens = View(p.options.kv_lens);
    OK(attend, p, outputs, &options);
    EXPECT_TRUE(Oracle(p).accepts(outputs));
  }
}

flexattn_gradients c_gradients(const Gradients& places) {
  auto gradients = sized<flexattn_gradients>();
  gradients.out = View(places.out);
  gradients.lse = View(places.lse);
  gradients.q = View(places.q);
  gradients.k = View(places.k);
  gradients.v = View(places.v);
  gradients.sinks = View(places.sinks);
  return gradients;
}

TEST(CApi, ATableWithABuiltInNameKeepsIt) {
  const Tensor slopes = random_tensor(DType::f32, {4}, 1, 0.1);
  const Tensor zeros = Tensor::zeros(DType::f32, {4});
  const char* const text = "score + b[h] * abs(kv - q)";
  const Problem p(DType::f32, {.heads = 4, .kv_heads = 2, .q_len = 9, .kv_len = 20},
                  {.score_mod = ScoreMod::parse(text, {Captured(slopes, "b")}),
                   .sinks = random_tensor(DType::f32, {4}, 2)});
  const Outputs outputs(p);
  const View q(p.q), k(p.k), v(p.v), out(outputs.out);
  const flexattn_capture first{"b", View(zeros)};
  CScoreMod score;
  OK(flexattn_score_mod_parse, text, &first, 1, score.reset());
  Options options = writing(outputs);
  options.score_mod = score;
  options.sinks = View(p.options.sinks);

  CPlan plan;
  OK(flexattn_plan_create, plan.reset());
  OK(flexattn_plan_prepare, plan, q, k, v, &options);
  const flexattn_capture bound{"b", View(slopes)};
  auto run = sized<flexattn_run_options>();
  run.captures = &bound;
  run.capture_count = 1;
  OK(flexattn_plan_run, plan, q, k, v, out, &run);
  EXPECT_TRUE(Oracle(p).accepts(outputs));

  zeros.copy_from(slopes);
  const Loss loss(p);
  const Gradients places = make_gradients(p, loss);
  const flexattn_capture learned{"b", View(places.captures[0].gradient)};
  flexattn_gradients gradients = c_gradients(places);
  gradients.captures = &learned;
  gradients.capture_count = 1;
  OK(flexattn_attention_backward, q, k, v, out, &gradients, &options);
  EXPECT_TRUE(GradientOracle(p, loss).accepts(take_gradients(places)));
}

TEST(CApi, GradientsOfDenseAndRaggedCalls) {
  const Tensor slopes = random_tensor(DType::f32, {4}, 1, 0.1);
  const flexattn_capture capture{"slopes", View(slopes)};
  const char* const text = "score + slopes[h] * abs(kv - q)";
  CScoreMod score;
  OK(flexattn_score_mod_parse, text, &capture, 1, score.reset());
  const Problem p(DType::bf16, {.heads = 4, .kv_heads = 2, .q_len = 70, .kv_len = 70},
                  {.score_mod = ScoreMod::parse(text, {Captured(slopes, "slopes")}),
                   .sinks = random_tensor(DType::f32, {4}, 2)});
  const Loss loss(p);
  const GradientOracle oracle(p, loss);
  const Outputs outputs(p);
  Options options = writing(outputs);
  options.score_mod = score;
  options.sinks = View(p.options.sinks);
  OK(attend, p, outputs, &options);

  Gradients places = make_gradients(p, loss);
  flexattn_gradients gradients = c_gradients(places);
  flexattn_capture learned[] = {{"slopes", View(places.captures[0].gradient)}, {}};
  gradients.captures = learned;
  gradients.capture_count = 1;
  const auto backward = [&](const Options* given, flexattn_error* to) {
    return flexattn_attention_backward(View(p.q), View(p.k), View(p.v), View(outputs.out),
                                       &gradients, given, to);
  };
  OK(backward, &options);
  EXPECT_TRUE(oracle.accepts(take_gradients(places)));

  Handle<flexattn_backward_plan, flexattn_backward_plan_free> plan;
  OK(flexattn_backward_plan_create, plan.reset());
  const auto run_plan = [&](const flexattn_run_options* given, flexattn_error* to) {
    return flexattn_backward_plan_run(plan, View(p.q), View(p.k), View(p.v), View(outputs.out),
                                      &gradients, given, to);
  };
  INVALID("the plan is empty", run_plan, nullptr);
  OK(flexattn_backward_plan_prepare, plan, View(p.q), View(p.k), View(p.v), &gradients, &options);
  auto info = sized<flexattn_plan_info>();
  OK(flexattn_backward_plan_get_info, plan, &info);
  std::vector<std::byte> workspace(info.workspace_bytes);
  auto run_options = sized<flexattn_run_options>();
  run_options.workspace = workspace.data();
  run_options.workspace_bytes = workspace.size();
  fill(places.q, kNan);
  fill(places.captures[0].gradient, kNan);
  OK(run_plan, &run_options);
  EXPECT_TRUE(oracle.accepts(take_gradients(places)));

  INVALID("options is NULL", backward, nullptr);
  gradients.capture_count = 2;
  INVALID("a capture's name is NULL", backward, &options);
  learned[1] = {"other", learned[0].values};
  INVALID("no gradient of 'other'", backward, &options);
  learned[1].name = "slopes";
  INVALID("asked for twice", backward, &options);
  gradients.out = {};
  INVALID("gradients.out is not defined", backward, &options);

  // The same memory, as one request.
  places = make_gradients(p, loss);
  gradients = c_gradients({as_ragged(places.out), as_ragged(places.lse), as_ragged(places.q),
                           as_ragged(places.k), as_ragged(places.v), places.sinks});
  learned[0].values = View(places.captures[0].gradient);
  gradients.captures = learned;
  gradients.capture_count = 1;
  options.lse = View(as_ragged(outputs.lse));
  options.max_scores = {};
  auto kv = sized<flexattn_key_values>();
  kv.k = View(as_ragged(p.k));
  kv.v = View(as_ragged(p.v));
  const Tensor starts = integers({0, 70});
  auto batch = sized<flexattn_ragged_batch>();
  batch.q_starts = View(starts);
  OK(flexattn_attention_backward_ragged, View(as_ragged(p.q)), &kv, View(as_ragged(outputs.out)),
     &batch, &gradients, &options);
  EXPECT_TRUE(oracle.accepts(take_gradients(places)));
  fill(places.k, kNan);
  OK(flexattn_backward_plan_prepare_ragged, plan, View(as_ragged(p.q)), &kv, &batch, &gradients,
     &options);
  OK(flexattn_backward_plan_run_ragged, plan, View(as_ragged(p.q)), &kv,
     View(as_ragged(outputs.out)), &gradients, nullptr);
  EXPECT_TRUE(oracle.accepts(take_gradients(places)));
}

TEST(CApi, ZeroIsTheDefaultUnlessGiven) {
  Problem p(DType::f32, kShape);
  const Outputs outputs(p);
  Options options = writing(outputs);
  OK(attend, p, outputs, &options);
  EXPECT_TRUE(Oracle(p).accepts(outputs));
  options.given = FLEXATTN_GIVEN_SCALE;
  p.options.scale = 0;
  OK(attend, p, outputs, &options);
  EXPECT_TRUE(Oracle(p).accepts(outputs));
}

TEST(CApi, StructsOfOtherReleases) {
  const Problem p = mean_position(DType::f32, {.q_len = 1, .kv_len = 4});
  const Outputs outputs(p);
  CMaskMod causal;
  OK(flexattn_mask_mod_parse, "q >= kv", nullptr, 0, causal.reset());
  struct {
    Options known = sized<Options>();
    std::uint64_t later = 0;
  } options;
  options.known.mask_mod = causal;
  options.known.q_offset = 3;

  options.known.struct_size = offsetof(Options, q_offset);
  OK(attend, p, outputs, &options);
  EXPECT_TRUE(is_all(outputs.out, 0));
  options.known.struct_size = sizeof(options);
  OK(attend, p, outputs, &options);
  EXPECT_TRUE(is_all(outputs.out, 1.5, 1e-6));
  options.later = 1;
  FAILS(FLEXATTN_UNSUPPORTED, "sets a field at byte", attend, p, outputs, &options);
  for (const std::uint64_t size : {0UL, 8UL, 12UL, 1UL << 40}) {
    options.known.struct_size = size;
    INVALID("options.struct_size is " + std::to_string(size), attend, p, outputs, &options);
  }

  struct {
    flexattn_system_info known{16, -1, 0, 77, 0, 0, 0};
    std::uint64_t later = 77;
  } info;
  OK(flexattn_get_system_info, &info.known);
  EXPECT_TRUE(info.known.threads == system_info().threads && info.known.isas == 77);
  info.known.struct_size = sizeof(info);
  OK(flexattn_get_system_info, &info.known);
  EXPECT_TRUE(info.later == 0 && info.known.struct_size == sizeof(info));
  EXPECT_TRUE(info.known.isas & (1 << FLEXATTN_ISA_PORTABLE) &&
              info.known.isas & (1 << info.known.best_isa) &&
              info.known.backends & (1 << FLEXATTN_BACKEND_CPU) &&
              info.known.gemm_providers & (1 << FLEXATTN_GEMM_BUILTIN));
  EXPECT_EQ(flexattn_version(), system_info().version);
  CText detail;
  OK(flexattn_backend_detail, FLEXATTN_BACKEND_CPU, detail.reset());
  EXPECT_STRNE(detail, "");
}

TEST(CApi, BadArgumentsAreNamedAndWriteNothing) {
  const Problem p(DType::f32, kShape);
  const Outputs outputs(p);
  struct Call {
    flexattn_tensor q;
    flexattn_tensor out;
    Options options = sized<Options>();
    flexattn_execution execution = sized<flexattn_execution>();
  };
  const struct {
    const char* text;
    void (*spoil)(Call&);
    flexattn_status status = FLEXATTN_INVALID_ARGUMENT;
  } cases[] = {{"q is not defined", [](Call& c) { c.q = {}; }},
               {"q: the dtype is 0", [](Call& c) { c.q.dtype = 0; }},
               {"q: the dtype is 16", [](Call& c) { c.q.dtype = 16; }},
               {"q: the rank is 9", [](Call& c) { c.q.rank = 9; }, FLEXATTN_LIMIT_EXCEEDED},
               {"negative", [](Call& c) { c.q.sizes[1] = -4; }},
               {"2^56", [](Call& c) { c.q.strides[0] = INT64_MIN; }, FLEXATTN_LIMIT_EXCEEDED},
               {"null pointer", [](Call& c) { c.q.data = nullptr; }},
               {"aligned", [](Call& c) { c.q.data = static_cast<char*>(c.q.data) + 1; }},
               {"lacks FLEXATTN_STRIDED", [](Call& c) { c.q.flags = 0; }},
               {"flags has bits", [](Call& c) { c.q.flags |= 4; }},
               {"the device is 2", [](Call& c) { c.q.device = 2; }},
               {"const memory", [](Call& c) { c.out.flags |= FLEXATTN_READ_ONLY; }},
               {"given has bits", [](Call& c) { c.options.given = FLEXATTN_GIVEN_STREAM; }},
               {"finite", [](Call& c) { c.options.scale = kNan; }},
               {"execution.struct_size", [](Call& c) { c.execution.struct_size = 0; }},
               {"negative", [](Call& c) { c.execution.threads = INT64_MIN; }},
               {"limit", [](Call& c) { c.execution.threads = 1L << 32; }, FLEXATTN_LIMIT_EXCEEDED},
               {"backend is 4", [](Call& c) { c.execution.backend = 4; }},
               {"max_isa is 10", [](Call& c) { c.execution.max_isa = 10; }},
               {"gemm is 3", [](Call& c) { c.execution.gemm = 3; }},
               {"cuda_kernel is 3", [](Call& c) { c.execution.cuda_kernel = 3; }}};
  for (const auto& [text, spoil, status] : cases) {
    Call c{View(p.q), View(outputs.out)};
    c.options.execution = &c.execution;
    spoil(c);
    FAILS(status, text, flexattn_attention, &c.q, View(p.k), View(p.v), &c.out, &c.options) << text;
  }
  INVALID("k is NULL", flexattn_attention, View(p.q), nullptr, View(p.v), View(outputs.out),
          nullptr);
  EXPECT_TRUE(outputs.untouched());

  CMaskMod mod;
  const flexattn_capture nameless{nullptr, View(p.q)};
  const flexattn_capture garbled{"\xff\x1b\xc3", {}};
  INVALID(R"(\xff\x1b\xc3 is not defined)", flexattn_mask_mod_parse, "True", &garbled, 1,
          mod.reset());
  INVALID("text is NULL", flexattn_mask_mod_parse, nullptr, nullptr, 0, mod.reset());
  INVALID("captures is NULL", flexattn_mask_mod_parse, "True", nullptr, 1, mod.reset());
  INVALID("negative: -1", flexattn_mask_mod_parse, "True", &nameless, -1, mod.reset());
  INVALID("name is NULL", flexattn_mask_mod_parse, "True", &nameless, 1, mod.reset());
  INVALID("result pointer is NULL", flexattn_mask_mod_parse, "True", nullptr, 0, nullptr);
  FAILS(FLEXATTN_BAD_EXPRESSION, "column", flexattn_mask_mod_parse, "q >", nullptr, 0, mod.reset());
  EXPECT_EQ(flexattn_mask_mod_parse("q >", nullptr, 0, mod.reset(), nullptr),
            FLEXATTN_BAD_EXPRESSION);
  EXPECT_EQ(mod.pointer, nullptr);
  EXPECT_STREQ(flexattn_status_name(FLEXATTN_CACHE_FULL), "cache_full");
  EXPECT_STREQ(flexattn_status_name(10), "unknown");
}

TEST(CApi, NoExceptionCrosses) {
  const Problem p(DType::f32, kShape);
  const Outputs outputs(p);
  Handle<flexattn_pool, flexattn_pool_free> pool;
  const auto throwing = [](void*, std::int32_t, flexattn_task, void*) {
    std::string text;
    while (text.size() < 2000) {
      text += "\u00e9";
    }
    throw std::runtime_error(text);
  };
  INVALID("has 0", flexattn_pool_create, 0, throwing, nullptr, pool.reset());
  INVALID("run is NULL", flexattn_pool_create, 2, nullptr, nullptr, pool.reset());
  OK(flexattn_pool_create, 2, throwing, nullptr, pool.reset());
  auto execution = sized<flexattn_execution>();
  execution.pool = pool;
  auto options = sized<Options>();
  options.execution = &execution;
  FAILS(FLEXATTN_INTERNAL_ERROR, "\u00e9", attend, p, outputs, &options);
  EXPECT_EQ(std::strlen(error.message), 1018) << "cut between two characters";

  // Each allocation fails in turn. The memory is released once, and only if it changed hands.
  const Tensor table = integers({0, 1});
  int failures = 0;
  for (flexattn_status status = FLEXATTN_OUT_OF_MEMORY; status != FLEXATTN_OK; ++failures) {
    int releases = 0;
    flexattn_capture capture{"table", View(table)};
    CScoreMod mod;
    {
      const FailingAllocations failing(failures);
      status = flexattn_owner_create([](void* count) { ++*static_cast<int*>(count); }, &releases,
                                     &capture.values.owner, &error);
      if (status == FLEXATTN_OK) {
        status = flexattn_score_mod_parse("score + table[b]", &capture, 1, mod.reset(), &error);
      }
    }
    ASSERT_TRUE(status == FLEXATTN_OK || gives(status, FLEXATTN_OUT_OF_MEMORY, "out of memory"));
    const int handed_over = capture.values.owner != nullptr ? 1 : 0;
    flexattn_owner_free(capture.values.owner);
    EXPECT_EQ(releases, status == FLEXATTN_OK ? 0 : handed_over);
    mod.reset();
    EXPECT_EQ(releases, handed_over);
  }
  EXPECT_GT(failures, 5);
}

TEST(CApi, PlansRebindWithoutAllocating) {
  const char* const name = "a_name_too_long_for_a_short_string";
  const std::string text = std::string("score + ") + name + "[h, kv]";
  const Tensor first = Tensor::zeros(DType::f32, {4, 150});
  const Tensor second = random_tensor(DType::f32, {4, 150}, 5);
  const Problem p(DType::bf16, kShape,
                  {.score_mod = ScoreMod::parse(text, {Captured(second, name)}),
                   .scale = 0.5,
                   .sinks = random_tensor(DType::f32, {4}, 2)});
  const Outputs outputs(p);
  const View q(p.q), k(p.k), v(p.v), out(outputs.out);
  CPlan plan;
  OK(flexattn_plan_create, plan.reset());
  INVALID("empty", flexattn_plan_run, plan, q, k, v, out, nullptr);

  int tasks = 0;
  {
    // The plan outlives these handles.
    Handle<flexattn_pool, flexattn_pool_free> pool;
    const auto backwards = [](void* total, std::int32_t count, flexattn_task task, void* context) {
      *static_cast<int*>(total) += count;
      while (count-- > 0) {
        task(context, count);
      }
    };
    OK(flexattn_pool_create, 3, backwards, &tasks, pool.reset());
    const flexattn_capture capture{name, View(first)};
    CScoreMod mod;
    CText printed;
    OK(flexattn_score_mod_parse, text.c_str(), &capture, 1, mod.reset());
    OK(flexattn_score_mod_print, mod, printed.reset());
    EXPECT_EQ(printed.pointer, to_string(p.options.score_mod));
    auto execution = sized<flexattn_execution>();
    execution.pool = pool;
    execution.max_isa = FLEXATTN_ISA_PORTABLE;
    execution.gemm = FLEXATTN_GEMM_BUILTIN;
    auto options = sized<Options>();
    options.score_mod = mod;
    options.execution = &execution;
    OK(flexattn_plan_prepare, plan, q, k, v, &options);
  }
  auto info = sized<flexattn_plan_info>();
  CText explanation;
  OK(flexattn_plan_get_info, plan, &info);
  OK(flexattn_plan_explain, plan, explanation.reset());
  EXPECT_EQ(info.backend, FLEXATTN_BACKEND_CPU);
  EXPECT_NE(std::strstr(explanation, "portable"), nullptr);
  OK(flexattn_plan_check_status, plan, 0);

  std::vector<std::byte> workspace(info.workspace_bytes);
  flexattn_capture bound[] = {{name, View(second)}, {name, View(second)}};
  auto run = sized<flexattn_run_options>();
  run.workspace = workspace.data();
  run.workspace_bytes = workspace.size();
  run.captures = bound;
  run.capture_count = 1;
  run.scale = 0.5;
  run.sinks = View(p.options.sinks);
  run.lse = View(outputs.lse);
  run.max_scores = View(outputs.max_scores);
  EXPECT_EQ(count_allocations([&] { OK(flexattn_plan_run, plan, q, k, v, out, &run); }), 0);
  EXPECT_TRUE(Oracle(p).accepts(outputs));
  EXPECT_GT(tasks, 1);

  run.capture_count = 2;
  INVALID(std::string(name) + "' is bound twice", flexattn_plan_run, plan, q, k, v, out, &run);
  bound[1].name = "other";
  INVALID("cannot bind 'other'", flexattn_plan_run, plan, q, k, v, out, &run);
  run.capture_count = 0;
  run.workspace_bytes = 1;
  INVALID("workspace", flexattn_plan_run, plan, q, k, v, out, &run);
  run.workspace = nullptr;
  INVALID("workspace is NULL", flexattn_plan_run, plan, q, k, v, out, &run);
  INVALID("q is NULL", flexattn_plan_prepare, plan, nullptr, k, v, nullptr);
  INVALID("empty", flexattn_plan_run, plan, q, k, v, out, nullptr);
}

TEST(CApi, MergesStates) {
  const Problem p(DType::f32, kShape, {.sinks = random_tensor(DType::f32, {4}, 2)});
  const Oracle oracle(p);
  const Outputs whole = run(p, {});
  // Fewer parts than fit on the stack, and more.
  for (const int count : {3, 25}) {
    std::vector<Outputs> held;
    std::vector<flexattn_attention_state> parts;
    for (int i = 0; i < count; ++i) {
      Problem part = p;
      part.k = p.k.slice(2, i, 150, count);
      part.v = p.v.slice(2, i, 150, count);
      const Outputs& outputs = held.emplace_back(part);
      const Options options = writing(outputs);
      OK(attend, part, outputs, &options);
      parts.push_back({View(outputs.out), View(outputs.lse)});
    }
    const Outputs merged(p);
    auto options = sized<flexattn_merge_options>();
    options.sinks = View(p.options.sinks);
    options.lse = View(merged.lse);
    OK(flexattn_merge_states, parts.data(), count, View(merged.out), &options);
    EXPECT_TRUE(oracle.accepts({merged.out, merged.lse, whole.max_scores}));
  }
}

}  // namespace
}  // namespace flexattn::test
