// The registry. The suites of tests/dispatch hold each engine's results to the bounds.

#include <gtest/gtest.h>

#include <set>

#include "core/check.h"
#include "core/isa.h"
#include "cpu/engines/decoders.h"
#include "cpu/engines/provider.h"
#include "support/problem.h"

namespace flexattn::cpu {
namespace {

constexpr std::array kStored = {DType::f32,      DType::bf16, DType::f16, DType::i8,
                                DType::fp8_e4m3, DType::q8_0, DType::q4_0};

std::vector<Operands> every_kind(Isa isa) {
  std::vector<Operands> all;
  for (const GemmProvider provider : usable_providers()) {
    for (const DType queries : test::kDTypes) {
      for (const DType keys : kStored) {
        for (const DType values : kStored) {
          all.push_back({isa, provider, queries, keys, values, 64, 64, false});
          all.push_back({isa, provider, queries, keys, values, 64, 64, true});
        }
      }
    }
  }
  return all;
}

TEST(Engines, EveryCallGetsKernelsThatFitTogether) {
  for (const Isa isa : usable_isas()) {
    for (const Operands& operands : every_kind(isa)) {
      SCOPED_TRACE(
          concat(isa, ": ", operands.queries, " over ", operands.keys, " and ", operands.values));
      const auto scores = choose(&Engine::score_product, operands);
      const auto values = choose(&Engine::value_product, operands);
      ASSERT_TRUE(scores.kernels != nullptr && values.kernels != nullptr);
      EXPECT_EQ(scores->panel_rows, values->panel_rows);
      EXPECT_EQ(scores->depth, values->depth);
      for (const std::int64_t rows : {1, 3, 5, kMostPanelRows}) {
        EXPECT_NE(choose(&Engine::key_decoder, operands, rows).kernels, nullptr);
        EXPECT_NE(choose(&Engine::value_decoder, operands, rows).kernels, nullptr);
      }
    }
  }
}

// So the suites, which run every kind of call on every instruction set, reach it.
TEST(Engines, EachIsChosenForSomeCall) {
  std::set<std::string_view> listed;
  std::set<std::string_view> chosen;
  for (const Isa isa : usable_isas()) {
    for (const Engine* engine : engines(isa)) {
      if (!engine->name.starts_with("onednn")) {  // Whether it can run is oneDNN's to say.
        listed.insert(engine->name);
      }
    }
    for (Operands operands : every_kind(isa)) {
      operands.may_use_bytes = operands.may_round;
      const std::int64_t panel_rows = choose(&Engine::score_product, operands)->panel_rows;
      if (const auto bytes = choose(&Engine::byte_products, operands, panel_rows);
          bytes.kernels != nullptr) {
        chosen.insert(bytes.engine->name);
      }
      chosen.insert(choose(&Engine::score_product, operands).engine->name);
      chosen.insert(choose(&Engine::key_decoder, operands, 1).engine->name);
    }
  }
  for (const std::string_view name : listed) {
    EXPECT_TRUE(chosen.contains(name)) << name;
  }
}

TEST(Engines, ExplainGivesEachOnesJobsOrItsReason) {
  for (const test::Target& target : test::cpu_targets()) {
    const test::Problem problem(DType::f32, {1, 1, 1, 100, 100, 32});
    const std::string text = make_plan(problem, target.execution).explain();
    for (const Engine* engine : engines(best_isa(target.execution.max_isa))) {
      EXPECT_NE(text.find(concat("engine ", engine->name, ": ")), std::string::npos) << text;
    }
    EXPECT_NE(text.find("f32: prefill scores, prefill values"), std::string::npos) << text;
    EXPECT_EQ(text.find("decode scores"), std::string::npos) << text;
  }
}

TEST(Engines, QuantizedOperandsStayOnTheBf16Units) {
  for (const Isa isa : usable_isas()) {
    const auto engine_for = [&](DType queries, DType stored, bool may_round) {
      const Operands operands{isa,      GemmProvider::builtin, queries, stored, stored, 64, 64,
                              may_round};
      return choose(&Engine::score_product, operands).engine;
    };
    const Engine* best = engine_for(DType::bf16, DType::bf16, false);
    for (const DType stored : {DType::i8, DType::fp8_e4m3, DType::q8_0, DType::q4_0}) {
      EXPECT_EQ(engine_for(DType::bf16, stored, false), best);
      EXPECT_EQ(engine_for(DType::f16, stored, false)->name, "f32");
    }
    EXPECT_EQ(engine_for(DType::f32, DType::f32, true), best);
  }
}

}  // namespace
}  // namespace flexattn::cpu
