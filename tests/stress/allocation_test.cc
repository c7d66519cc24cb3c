#include <gtest/gtest.h>

#include <cstdio>

#include "stress/c_scenarios.h"
#include "stress/scenarios.h"

namespace flexattn::test {
namespace {

// What a scenario runs on, besides the library's own kernels.
enum Also { nothing = 0, onednn = 1, the_reference = 2 };

struct Case {
  const char* name;
  Scenario scenario;
  int also = nothing;
};

#define CASE(name, ...) {#name, scenarios::name, __VA_ARGS__}
constexpr Case kCases[] = {
    CASE(tensors),
    CASE(traced_mods),
    CASE(parsed_mods),
    CASE(ready_made_mod<0>),
    CASE(ready_made_mod<1>),
    CASE(ready_made_mod<2>),
    CASE(ready_made_mod<3>),
    CASE(ready_made_mod<4>),
    CASE(block_masks),
    CASE(dense_attention, onednn | the_reference),
    CASE(plans, onednn),
    CASE(ragged_attention, the_reference),
    CASE(gradients, the_reference),
    CASE(ragged_gradients),
    CASE(cache),
    CASE(saving),
    CASE(reading),
    CASE(frozen_weights, onednn),
    CASE(a_large_weight, onednn),
    CASE(constants),
    CASE(loading_layers),
    CASE(loading_a_checkpoint),
    CASE(running_layers, onednn),
    CASE(c_basics),
    CASE(c_masks),
    CASE(c_attention),
    CASE(c_serving),
    CASE(c_weights),
    CASE(c_stored_mods),
};

class Allocations : public testing::TestWithParam<Case> {};

TEST_P(Allocations, FailInTurn) {
  const auto [name, scenario, also] = GetParam();
  const std::int64_t stride = setting("FLEXATTN_TEST_ALLOCATION_STRIDE", 5);
  std::vector<Target> chosen = {cpu_targets().at(0)};
  if ((also & onednn) != 0 && !never_allocates(cpu_targets().back().execution)) {
    chosen.push_back(cpu_targets().back());
  }
  if ((also & the_reference) != 0) {
    chosen.push_back(reference());
  }
  for (const Target& target : chosen) {
    SCOPED_TRACE(target.name);
    // oneDNN does not survive the failure of its own allocations.
    const Reach reach = never_allocates(target.execution) ? Reach::everything : Reach::own_code;
    std::int64_t failures = 0;
    for (const bool lasting : {false, true}) {
      failures += fail_in_turn(scenario, target.execution, {reach, lasting}, stride);
      ASSERT_FALSE(HasFailure());
    }
    EXPECT_GT(failures, 0);
    if (stride == 1) {
      std::puts(concat(name, " on ", target.name, ": ", failures, " failures").c_str());
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Each, Allocations, testing::ValuesIn(kCases), [](const auto& given) {
  std::string name = given.param.name;
  std::erase_if(name, [](char c) { return c == '<' || c == '>'; });
  return name;
});

}  // namespace
}  // namespace flexattn::test
