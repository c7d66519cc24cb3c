#include <gtest/gtest.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <latch>
#include <thread>

#include "io/scratch_folder.h"
#include "stress/differential.h"
#include "stress/server.h"
#include "stress/shared.h"
#include "support/allocations.h"

namespace flexattn::test {
namespace {

std::string how_to_repeat;

// A stray access ends at a guard page.
void report_crash(int signal) {
  static_cast<void>(!write(STDERR_FILENO, how_to_repeat.data(), how_to_repeat.size()));
  static_cast<void>(std::signal(signal, SIG_DFL));
}

TEST(Differential, RandomProblemsMatchTheReference) {
  const Int first = setting("FLEXATTN_TEST_SEED", 0);
  const Int count = setting("FLEXATTN_TEST_PROBLEMS", 300);
  const auto handler = std::signal(SIGSEGV, report_crash);
  Tally tally;
  Int problems = 0;
  Int failures = 0;
  for (Int seed = first; seed < first + count && failures < 10; ++seed) {
    if (!takes_turn()) {
      continue;
    }
    how_to_repeat =
        concat("\nRepeat it with: make check-differential SEED=", seed, " PROBLEMS=1\n");
    SCOPED_TRACE(how_to_repeat);
    testing::AssertionResult result = testing::AssertionFailure();
    EXPECT_NO_THROW(result = RandomCall(seed, tally).matches_reference());
    EXPECT_TRUE(result);
    ++problems;
    failures += result ? 0 : 1;
  }
  static_cast<void>(std::signal(SIGSEGV, handler));
  std::puts(concat(problems, " problems from seed ", first, ", of which ", failures, " failed\n",
                   tally.table())
                .c_str());
  if (problems >= 300) {
    EXPECT_EQ(tally.missing(), "");
  }
}

TEST(Threads, EightCallersShareEverything) {
  const ScratchFolder folder;
  const std::string checkpoint = folder.path("layer");
  save_safetensors(checkpoint, Shared::checkpoint());
  SpawningPool pool(3);

  for (const Target& target : cpu_targets()) {
    Execution alone = target.execution;
    alone.threads = 1;
    Execution pooled = target.execution;
    pooled.pool = &pool;
    Execution helped = target.execution;
    helped.threads = 2;

    Shared model(checkpoint, alone);
    const Oracle dense(model.prefill);
    const BatchOracle paged(model.batch);
    const Loss loss(model.prefill);
    const GradientOracle gradients(model.prefill, loss);
    const NamedGradients rest = model.use_the_rest(0, alone);

    for (Int round = 0; round < setting("FLEXATTN_TEST_ROUNDS", 2) && !HasFailure(); ++round) {
      // The last caller to finish destroys it.
      auto owner = std::make_shared<Shared>(checkpoint, pooled);
      std::latch start(kCallers);
      const auto call = [&](const std::shared_ptr<Shared>& shared, int caller) {
        SCOPED_TRACE(concat("caller ", caller, " in round ", round, " on ", target.name));
        const Execution& execution = caller % 4 == 0 ? alone : caller % 4 == 1 ? helped : pooled;
        constexpr int kJobs = 9;
        start.arrive_and_wait();
        // Half of them start with the same job.
        for (Int turn = 0; turn < kJobs; ++turn) {
          const auto job = static_cast<int>((turn + round + caller % 2 * caller) % kJobs);
          if (job < 4) {
            EXPECT_TRUE(dense.accepts(shared->attend_densely(job, execution)));
          } else if (job < 6) {
            EXPECT_TRUE(paged.accepts(shared->attend_to_pages(job - 4, execution)));
          } else if (job == 6) {
            EXPECT_TRUE(gradients.accepts(differentiate(shared->prefill, loss, execution)));
          } else if (job == 7) {
            EXPECT_TRUE(same_bits(shared->use_the_rest(caller, execution), rest));
          } else {
            shared->make_errors(caller, execution);
          }
        }
      };
      std::array<std::jthread, kCallers> callers;
      for (int caller = 0; caller < kCallers; ++caller) {
        callers[caller] = std::jthread(call, owner, caller);
      }
      owner.reset();
    }
  }
}

TEST(Soak, MemoryStaysFlat) {
  // Without a duration it runs a fixed number of steps, too few to show in the resident memory.
  const std::chrono::seconds duration(setting("FLEXATTN_TEST_SECONDS", 0));
  const bool is_timed = duration.count() > 0;
  const Int steps = is_timed ? 5000 : 200;
  // malloc may round a block up by more in one round than in another. The smallest leak in each
  // step, or in each change of the mods, is well above this.
  constexpr Int kHeapSlack = 256;
  constexpr Int kResidentSlack = 1 << 20;

  Server server;
  // The thread's recent plans take some rounds to grow to their largest problems.
  for (int round = 0; round < 6; ++round) {
    server.serve_round(steps);
  }
  const Int resident = resident_bytes();
  const Int heap = live_heap_bytes();
  Int most_resident = 0;
  Int most_heap = 0;
  const auto end = std::chrono::steady_clock::now() + duration;
  for (int round = 0; (round < 2 || std::chrono::steady_clock::now() < end) && !HasFailure();
       ++round) {
    server.serve_round(steps);
    most_heap = std::max(most_heap, live_heap_bytes());
    most_resident = std::max(most_resident, resident_bytes());
    EXPECT_LE(most_heap, heap + kHeapSlack) << "in round " << round;
    EXPECT_TRUE(!is_timed || most_resident <= resident + kResidentSlack) << "in round " << round;
  }

  const Server::Counts& counts = server.counts();
  std::puts(concat(counts.steps, " steps (", counts.checked_steps, " checked), ", counts.tokens,
                   " tokens, ", counts.requests, " requests (", counts.forks, " forks, ",
                   counts.evictions, " evicted), ", counts.refusals, " bad calls\n",
                   "live heap bytes: ", heap, " after the warm-up, then at most ", most_heap, "\n",
                   "resident bytes: ", resident, " after the warm-up, then at most ", most_resident)
                .c_str());
  EXPECT_GT(std::min({heap, resident, counts.forks, counts.evictions, counts.refusals}), 0);
}

}  // namespace
}  // namespace flexattn::test
