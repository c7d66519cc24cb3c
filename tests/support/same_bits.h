#pragma once

// The promise that a result's bits do not depend on the number of threads.

#include <gtest/gtest.h>

#include <concepts>

#include "support/oracle.h"
#include "support/pools.h"

namespace flexattn::test {

// One thread's result is right, and a pool of `threads` gives its bits, as do `at_once` real
// threads. `call` makes a result with an execution.
template <std::invocable<const Execution&> Call>
void expect_right_on_one_thread_and_on(int threads, const Call& call, const auto& oracle,
                                       Execution execution, int at_once = 0) {
  execution.threads = 1;
  const auto alone = call(execution);
  EXPECT_TRUE(oracle.accepts(alone));
  if (at_once > 0) {
    execution.threads = at_once;
    EXPECT_TRUE(same_bits(call(execution), alone));
  }
  SerialPool pool(threads);
  execution.threads = 0;
  execution.pool = &pool;
  EXPECT_TRUE(same_bits(call(execution), alone));
}

inline void expect_right_on_one_thread_and_on(int threads, const Problem& problem,
                                              const Oracle& oracle, const Execution& execution,
                                              int at_once = 0) {
  const auto call = [&](const Execution& given) { return run(problem, given); };
  expect_right_on_one_thread_and_on(threads, call, oracle, execution, at_once);
}

}  // namespace flexattn::test
