// Mods at every limit, on a thread with little stack.

#include <gtest/gtest.h>

#include <string>

#include "expr/differentiate.h"
#include "expr/parse.h"
#include "expr/probe.h"
#include "expr/term.h"
#include "support/errors.h"
#include "support/small_stack.h"

namespace flexattn::test {
namespace {

std::string nested(const std::string& before, const std::string& after, int count) {
  std::string text = "score";
  for (int i = 0; i < count; ++i) {
    text.insert(0, before);
    text += after;
  }
  return text;
}

void use_in_every_way(const std::string& text) {
  const ScoreMod mod = ScoreMod::parse(text, {Captured(std::vector<double>{0.5}, "t")});
  EXPECT_TRUE(round_trips(mod));
  EXPECT_TRUE(same_graph(graph_of(compose(mod, ScoreMod::parse("score"))), graph_of(mod)));
  EXPECT_FALSE(run(expr::differentiate(graph_of(mod), std::array{0}).graph, {}, 0.5).fault);
}

TEST(SmallStack, DeepTextGivesTheResultOrAnError) {
  on_a_small_stack([] {
    for (const auto& [before, after] : {std::pair("sin(", ")"),
                                        {"(", ")"},
                                        {"-", ""},
                                        {"0.5 ** ", ""},
                                        {"1 if q else ", ""},
                                        {"max(t[0], ", ")"}}) {
      use_in_every_way(nested(before, after, expr::kMaxNesting - 1));
      EXPECT_TRUE(fails_with(ErrorCode::limit_exceeded, {"100 levels"},
                             [text = nested(before, after, 1000)] {
                               ScoreMod::parse(text, {Captured(std::vector<double>{0.5}, "t")});
                             }));
    }
  });
}

TEST(SmallStack, TheLongestChainsAreBuiltUsedAndFreed) {
  on_a_small_stack([] {
    for (const char* link : {".sin()", " * t[0]", " + q / 3", ".abs()"}) {
      use_in_every_way(nested("", link, expr::kMaxDepth - 8));
    }
    EXPECT_TRUE(fails_with(ErrorCode::limit_exceeded, {"1024"},
                           [] { ScoreMod::parse(nested("", " + 1", 2000)); }));
  });
}

}  // namespace
}  // namespace flexattn::test
