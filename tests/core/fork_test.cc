#include "core/fork.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <functional>
#include <latch>
#include <thread>

#include "core/threads.h"

namespace flexattn::test {
namespace {

// Whether `body` returns true in a forked child. A child that hangs is ended by its alarm.
bool holds_in_child(const std::function<bool()>& body) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(body() ? 0 : 1);
  }
  int status = -1;
  return waitpid(child, &status, 0) == child && status == 0;
}

// Each item waits for the others, so this returns only if three threads run at once.
bool three_threads_meet() {
  std::atomic<int> arrived = 0;
  parallel_for(nullptr, 3, 3, [&](std::int64_t /*item*/, int /*worker*/) {
    for (++arrived; arrived < 3;) {
      std::this_thread::yield();
    }
  });
  return arrived == 3;
}

class Fork : public testing::Test {
#ifdef __SANITIZE_THREAD__
  void SetUp() override { GTEST_SKIP() << "ThreadSanitizer refuses new threads after a fork"; }
#endif
};

TEST_F(Fork, ParentChildAndGrandchildAllHaveSeveralThreads) {
  ASSERT_TRUE(three_threads_meet());
  EXPECT_TRUE(
      holds_in_child([] { return three_threads_meet() && holds_in_child(three_threads_meet); }));
  EXPECT_TRUE(three_threads_meet());
}

TEST_F(Fork, AChildFindsAnotherThreadsLocksFree) {
  SharedMutex written;
  SharedMutex read;
  std::latch locked(1);
  std::latch forked(1);
  const std::jthread holder([&] {
    const std::scoped_lock writing(written);
    const std::shared_lock reading(read);
    locked.count_down();
    forked.wait();
  });
  locked.wait();
  EXPECT_TRUE(holds_in_child([&] {
    const std::scoped_lock first(written);
    const std::scoped_lock second(read);
    return fork_depth() == 1;
  }));
  forked.count_down();
}

TEST_F(Fork, WaitsForAValueThatIsBeingMade) {
  std::latch begun(1);
  const auto value = [&] {
    return made_once([&] {
      begun.count_down();
      usleep(20'000);
      return 7;
    });
  };
  const std::jthread maker(value);
  begun.wait();
  EXPECT_TRUE(holds_in_child([&] { return value() == 7; }));
}

}  // namespace
}  // namespace flexattn::test
