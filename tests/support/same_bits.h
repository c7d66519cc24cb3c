#pragma once

// The promise that a result's bits do not depend on the number of threads.

#include <gtest/gtest.h>

#include "support/oracle.h"
#include "support/pools.h"

namespace flexattn::test {

// One thread's result is right, and a pool of `threads` gives its bits.
inline void expect_right_on_one_thread_and_on(int threads, const Problem& problem,
                                              const Oracle& oracle, Execution execution) {
  execution.threads = 1;
  const Outputs alone = run(problem, execution);
  EXPECT_TRUE(oracle.accepts(alone));
  SerialPool pool(threads);
  execution.threads = 0;
  execution.pool = &pool;
  EXPECT_TRUE(same_bits(run(problem, execution), alone));
}

}  // namespace flexattn::test
