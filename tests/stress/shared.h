#pragma once

// Everything that the API lets threads share, and the calls that they make on it.

#include <functional>
#include <map>

#include "capi/helpers.h"
#include "dispatch/ragged_batch.h"
#include "support/errors.h"
#include "support/gradients.h"

namespace flexattn::test {

inline constexpr int kCallers = 8;

// Two of these hold the same values, and share no object. Whatever an object works out on its first
// use is thus left to the callers.
class Shared {
 public:
  // The plans run on `execution`.
  Shared(const std::string& checkpoint, const Execution& execution)
      : file_(SafetensorsFile::open(checkpoint)) {
    constants_.load(file_);
    layer_ =
        AttentionLayer::load(constants_, "", layer_config(), {.freeze = {.execution = execution}});
    constants_.set("mask", prefill.options.mask_mod);
    constants_.set("score", prefill.options.score_mod);
    constants_.set("blocks", BlockMask::create(make_mask(), grid(execution)));
    dense_plan_ = make_plan(prefill, execution);
    paged_plan_ = paged_.plan(execution);
    const Append append{sequence_, kTokens};
    cache_.reserve({&append, 1});
    layer_plan_.replan(layer_, x_, LayerStep::of(cache_, 0), execution);
    flexattn_mask_mod_parse("q >= kv", nullptr, 0, c_mask_.reset(), nullptr);
  }

  static std::map<std::string, Tensor> checkpoint() {
    std::map<std::string, Tensor> tensors;
    for (const char* name : {"q_proj", "k_proj", "v_proj", "o_proj"}) {
      tensors[concat(name, ".weight")] =
          random_tensor(DType::bf16, {kWidth, kWidth}, tensors.size(), 0.1);
    }
    return tensors;
  }

  Problem prefill{DType::bf16,
                  {.heads = 4, .kv_heads = 2, .q_len = kTokens, .kv_len = 2 * kTokens},
                  {.score_mod = make_score(), .mask_mod = make_mask()}};
  Batch batch = make_batch();

  // Four ways to the answer of `prefill`, and two to that of `batch`.
  Outputs attend_densely(int way, const Execution& execution) const {
    Problem problem = prefill;
    AttentionOptions& options = problem.options;
    if (way == 0) {
      return run(dense_plan_, problem);
    }
    if (way == 1) {
      const MaskMod mask = constants_.mask_mod("mask");
      options.mask_mod = mask & MaskMod::parse(to_string(mask), mask.captures());
      options.score_mod = compose(constants_.score_mod("score"), ScoreMod::parse("score"));
    } else {
      options.block_mask = way == 2 ? constants_.block_mask("blocks")
                                    : BlockMask::create(options.mask_mod, grid(execution));
      options.mask_mod = {};
    }
    return run(problem, execution);
  }
  Outputs attend_to_pages(int way, const Execution& execution) const {
    if (way == 0) {
      return paged_.run(execution);
    }
    Outputs outputs = paged_.outputs();
    paged_plan_.run(paged_.q, paged_.kv, outputs.out,
                    {.lse = outputs.lse, .max_scores = outputs.max_scores});
    return outputs;
  }

  // The results of the other calls. Each caller has its own layer of the one cache.
  NamedGradients use_the_rest(int caller, const Execution& execution) {
    NamedGradients results;
    const auto output = [&](const char* name) {
      return results[name] = Tensor::empty(DType::f32, {kTokens, kWidth});
    };
    linear(x_, constants_.weight("o_proj.weight"), output("linear"), {.execution = execution});
    layer_.forward(x_, {.batch = {.q_starts = Ints{0, kTokens}}}, output("forward"),
                   {.execution = execution});
    layer_plan_.run(layer_, x_, cache_, caller, output("layer plan"));
    cache_.read(sequence_, caller, 0, output("cache").view({kTokens, 4, 16}), {}, execution);
    results["unpacked"] = layer_.weights().qkv.unpack();
    results["file"] = file_.read("k_proj.weight");
    results["indices"] = constants_.block_mask("blocks").slice(1, 3).to_indices().q_indices;

    const Tensor heads = x_.view({1, kTokens, 4, 16}).transpose(1, 2);
    const View in(heads);
    const View out(output("C").view({1, kTokens, 4, 16}).transpose(1, 2));
    auto alone = sized<flexattn_execution>();
    alone.threads = 1;
    auto options = sized<flexattn_attention_options>();
    options.mask_mod = c_mask_;
    options.execution = &alone;
    EXPECT_EQ(flexattn_attention(in, in, in, out, &options, nullptr), FLEXATTN_OK);
    return results;
  }

  // Each caller must get its own message.
  void make_errors(int caller, const Execution& execution) const {
    const std::string name = concat("name_of_caller_", caller);
    flexattn_error own{};
    CMaskMod mod;
    EXPECT_EQ(flexattn_mask_mod_parse(name.c_str(), nullptr, 0, mod.reset(), &own),
              FLEXATTN_BAD_EXPRESSION);
    EXPECT_TRUE(is_refused({name}, [&] { constants_.tensor(name); }));
    Problem past_the_tables = prefill;
    past_the_tables.options.q_offset = past_the_tables.options.kv_offset = 2 * kTokens;
    EXPECT_TRUE(fails_with(ErrorCode::mod_fault, {}, [&] { run(past_the_tables, execution); }));
    EXPECT_NE(std::string(own.message).find(name), std::string::npos) << own.message;
  }

 private:
  static constexpr Int kTokens = 80;
  static constexpr Int kWidth = 64;

  static MaskMod make_mask() {
    return masks::window(100, 60) &
           masks::document(
               tabulate(DType::i32, {2 * kTokens}, [](const Dims& i) { return i[0] / 70; }));
  }
  static ScoreMod make_score() { return scores::bias_table(random_tensor(DType::f32, {4, 33}, 1)); }
  static BlockMaskOptions grid(const Execution& execution) {
    return {{}, {}, kTokens, 2 * kTokens, 16, 32, execution};
  }
  static LayerConfig layer_config() {
    return {.heads = 4, .qk_dim = 16, .rotary = {rotary_frequencies(16)}, .mask_mod = make_mask()};
  }
  // Split keys, a shared prefix and a chunk of a prompt.
  static Batch make_batch() {
    Batch batch({.storage = DType::i8}, {{1, 2200}, {2, 300}, {66, 70}},
                {.score_mod = make_score(), .mask_mod = masks::causal()});
    batch.share(1, 0, 256);
    return batch;
  }

  Call paged_{batch, {.share_prefixes = true}};
  Tensor x_ = random_tensor(DType::bf16, {kTokens, kWidth}, 9);
  SafetensorsFile file_;
  Constants constants_;
  AttentionLayer layer_;
  Plan dense_plan_;
  Plan paged_plan_;
  LayerPlan layer_plan_;
  KvCache cache_{{.groups = {{{0, 1, 2, 3, 4, 5, 6, 7}, 3}}, .kv_heads = 4, .qk_dim = 16}};
  SequenceId sequence_ = cache_.add();
  CMaskMod c_mask_;
};

}  // namespace flexattn::test
