#include "core/threads.h"

#include <gtest/gtest.h>

#include <array>

#include "support/errors.h"
#include "support/pools.h"

namespace flexattn::test {
namespace {

class ParallelFor : public testing::Test {
 protected:
  std::vector<ThreadPool*> pools() { return {nullptr, &serial_, &spawning_}; }

 private:
  SerialPool serial_{5};
  SpawningPool spawning_{5};
};

TEST_F(ParallelFor, RunsEachItemOnceAndNeverSharesAWorker) {
  for (ThreadPool* pool : pools()) {
    for (const int threads : {1, 2, 5}) {
      for (const int items : {0, 1, 3, 200}) {
        std::vector<std::atomic<int>> calls(items);
        std::vector<std::atomic<bool>> in_use(threads);
        parallel_for(pool, threads, items, [&](std::int64_t item, int worker) {
          EXPECT_FALSE(in_use.at(worker).exchange(true));
          ++calls.at(item);
          in_use[worker] = false;
        });
        EXPECT_EQ(std::count(calls.begin(), calls.end(), 1), items);
      }
    }
  }
}

TEST_F(ParallelFor, RethrowsAndDropsTheRemainingItems) {
  for (ThreadPool* pool : pools()) {
    std::atomic<int> calls = 0;
    EXPECT_TRUE(fails_with(ErrorCode::mod_fault, {"from an item"}, [&] {
      parallel_for(pool, 3, 1000, [&](std::int64_t item, int /*worker*/) {
        ++calls;
        if (item >= 10) {
          throw Error(ErrorCode::mod_fault, "from an item");
        }
      });
    }));
    EXPECT_LE(calls, 10 + 3);
  }
}

TEST_F(ParallelFor, Nests) {
  std::atomic<int> calls = 0;
  parallel_for(nullptr, 2, 4, [&](std::int64_t /*item*/, int /*worker*/) {
    parallel_for(nullptr, 3, 5, [&](std::int64_t /*item*/, int /*worker*/) { ++calls; });
  });
  EXPECT_EQ(calls, 20);
}

TEST_F(ParallelFor, AsksThePoolForNoMoreTasksThanItems) {
  SerialPool pool(8);
  parallel_for(&pool, 8, 3, [](std::int64_t /*item*/, int /*worker*/) {});
  EXPECT_EQ(pool.most_tasks(), 3);
}

// Breaks ThreadPool's contract in the way that `misrun` does.
struct BrokenPool : ThreadPool {
  int threads() const override { return 3; }
  void run(int /*count*/, Task task, void* context) override { misrun(task, context); }

  std::function<void(Task, void*)> misrun;
};

TEST(RunTasks, RunsEachTaskOnceWhateverThePoolDoes) {
  using Task = ThreadPool::Task;
  std::array<std::atomic<int>, 3> calls = {};
  const Task count = [](void* context, int index) noexcept {
    std::this_thread::yield();
    ++static_cast<decltype(calls)*>(context)->at(index);
  };
  std::function<void()> late;
  std::jthread unawaited;
  const std::function<void(Task, void*)> misruns[] = {
      [&](Task task, void* context) { late = [=] { task(context, 0); }; },
      [&](Task /*task*/, void* /*context*/) { late(); },
      [&](Task task, void* context) { unawaited = std::jthread(task, context, 1); },
      [](Task task, void* context) {
        for (const int index : {1, 1, 3, -1}) {
          task(context, index);
        }
      }};
  BrokenPool pool;
  for (const auto& misrun : misruns) {
    pool.misrun = misrun;
    run_tasks(&pool, 3, 3, count, &calls);
    late();
    for (std::atomic<int>& each : calls) {
      EXPECT_EQ(each.exchange(0), 1);
    }
  }
}

TEST(ThreadCount, FollowsTheRequestAndThePool) {
  SerialPool pool(6);
  SerialPool no_threads(0);
  EXPECT_GE(thread_count({}), 1);
  EXPECT_EQ(thread_count({.threads = 7}), 7);
  EXPECT_EQ(thread_count({.pool = &pool}), 6);
  EXPECT_EQ(thread_count({.threads = 4, .pool = &pool}), 4);
  EXPECT_EQ(thread_count({.threads = 9, .pool = &pool}), 6);
  EXPECT_TRUE(is_refused({"-2"}, [] { thread_count({.threads = -2}); }));
  EXPECT_TRUE(is_refused({"0 threads"}, [&] { thread_count({.pool = &no_threads}); }));
  EXPECT_TRUE(fails_with(ErrorCode::limit_exceeded, {"1000000"},
                         [] { thread_count({.threads = 1000000}); }));
}

}  // namespace
}  // namespace flexattn::test
