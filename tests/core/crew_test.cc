// The default threads, and how many there are.

#include <gtest/gtest.h>
#include <omp.h>
#include <pthread.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <thread>

#include "core/check.h"
#include "core/cpus.h"
#include "core/threads.h"
#include "core/waiting.h"
#include "io/scratch_folder.h"

namespace flexattn::test {
namespace {

// Calls `each(index)` on `count` threads at once.
template <class Each>
void meet(int count, const Each& each) {
  std::atomic<int> arrived = 0;
  parallel_for(nullptr, count, count, [&](std::int64_t /*item*/, int worker) {
    each(worker);
    ++arrived;
    wait_until([&] { return arrived == count; });
  });
}

std::string status_of(pid_t thread, const std::string& field) {
  std::ifstream file(concat("/proc/self/task/", thread, "/status"));
  for (std::string word; file >> word;) {
    if (word == field && file >> word) {
      return word;
    }
  }
  return "";
}

TEST(Crew, ASmallJobWakesOnlyItsOwnHelpers) {
  std::vector<pid_t> threads(64);
  meet(64, [&](int worker) { threads[worker] = gettid(); });
  const auto naps = [&] {
    std::vector<std::string> counts;
    for (int index = 3; index < 64; ++index) {
      wait_until([&] { return status_of(threads[index], "State:") == "S"; });
      counts.push_back(status_of(threads[index], "voluntary_ctxt_switches:"));
    }
    return counts;
  };
  const std::vector<std::string> before = naps();
  for (int job = 0; job < 100; ++job) {
    parallel_for(nullptr, 64, 3, [](std::int64_t /*item*/, int /*worker*/) { usleep(10); });
  }
  EXPECT_EQ(naps(), before);
  meet(64, [&](int worker) { EXPECT_EQ(threads[worker], gettid()); });
}

std::atomic<int> held = 0;

TEST(Crew, DoesNotWaitForAHelperWithoutACore) {
  pthread_t helper = {};
  pid_t id = 0;
  meet(2, [&](int worker) {
    if (worker == 1) {
      helper = pthread_self();
      id = gettid();
    }
  });
  wait_until([&] { return status_of(id, "State:") == "S"; });
  const auto before = std::signal(SIGPROF, [](int) {
    for (held = 1; held == 1;) {
    }
    held = 0;
  });
  pthread_kill(helper, SIGPROF);
  wait_until([] { return held == 1; });
  int calls = 0;
  for (int job = 0; job < 100; ++job) {
    parallel_for(nullptr, 2, 4, [&](std::int64_t /*item*/, int /*worker*/) { ++calls; });
  }
  held = 2;
  wait_until([] { return held == 0; });
  static_cast<void>(std::signal(SIGPROF, before));
  EXPECT_EQ(calls, 400);
}

// Pauses let helpers fall asleep at every point of a job.
TEST(Crew, RunsEachTaskOnceAsHelpersComeAndGo) {
  std::array<int, 9> calls = {};
  std::array<int, 9> expected = {};
  for (int job = 0; job < 3000; ++job) {
    const int count = 2 + job * 5 % 8;
    std::for_each_n(expected.begin(), count, [](int& each) { ++each; });
    const ThreadPool::Task add = [](void* context, int index) noexcept {
      if (++static_cast<int*>(context)[index] % 97 == 0) {
        usleep(200);
      }
    };
    run_tasks(nullptr, 9, count, add, calls.data());
    ASSERT_EQ(calls, expected);
    if (job % 50 == 0) {
      usleep(1800 + job / 7);
    }
  }
}

TEST(Crew, EndsWithItsThreadAndServesItsLastDestructors) {
  std::atomic<int> calls = 0;
  struct Late {
    ~Late() {
      parallel_for(nullptr, 3, 3, [&](std::int64_t /*item*/, int /*worker*/) { ++counted; });
    }
    std::atomic<int>& counted;
  };
  std::array<pid_t, 3> threads = {};
  std::thread([&] {
    thread_local const Late late{calls};
    meet(3, [&](int worker) { threads[worker] = gettid(); });
  }).join();
  EXPECT_EQ(calls, 3);
  wait_until([&] { return status_of(threads[2], "State:").empty(); });
}

#ifndef __SANITIZE_THREAD__  // It cannot see inside libgomp.
TEST(DefaultThreads, AreOpenMpsOnRequest) {
  const auto in_region = [] {
    std::atomic<int> count = 0;
    meet(2, [&](int /*worker*/) { count += omp_in_parallel(); });
    return count.load();
  };
  use_openmp_threads();
  EXPECT_EQ(in_region(), 2);
  set_default_threads(DefaultThreads::openmp_while_prompt);
  std::thread([&] {
    EXPECT_EQ(in_region(), 2);
    const ThreadPool::Task stall = [](void* /*context*/, int index) noexcept {
      usleep(index * 3000);
    };
    do {
      for (int region = 0; region < 3; ++region) {
        run_tasks(nullptr, 2, 2, stall, nullptr);
      }
    } while (in_region() != 0);
  }).join();
  use_openmp_threads(false);
  EXPECT_EQ(in_region(), 0);
}
#endif

TEST(DefaultThreads, FollowTheAffinityMaskUnlessChosen) {
  if (std::getenv("OMP_NUM_THREADS") != nullptr || omp_get_proc_bind() != omp_proc_bind_false) {
    GTEST_SKIP() << "OpenMP's variables choose";
  }
  std::thread([] {
    CpuSet one;
    one.add(sched_getcpu());
    one.bind();
    EXPECT_EQ(thread_count({}), 1);
    const int chosen = omp_get_max_threads() + 3;
    omp_set_num_threads(chosen);
    EXPECT_EQ(thread_count({}), chosen);
  }).join();
}

TEST(CpuQuota, IsTheLeastOfAllGroupsInWholeCpus) {
  using Files = std::vector<std::pair<std::string, std::string>>;
  const auto quota = [](const std::string& membership, const Files& files) {
    const ScratchFolder folder;
    std::ofstream(folder.path("own")) << membership;
    for (const auto& [name, text] : files) {
      const std::filesystem::path path = folder.path("mount/" + name);
      std::filesystem::create_directories(path.parent_path());
      std::ofstream(path) << text << "\n";
    }
    return read_cpu_quota(folder.path("own").c_str(), folder.path("mount").c_str()).value_or(0);
  };
  EXPECT_EQ(quota("", {}), 0);
  EXPECT_EQ(quota("0::/\n", {{"cpu.max", "max 100000"}}), 0);
  EXPECT_EQ(quota("0::/\n", {{"cpu.max", "250000 100000"}}), 2);
  EXPECT_EQ(quota("0::/\n", {{"cpu.max", "500 100000"}}), 1);
  EXPECT_EQ(
      quota("0::/a/b/c\n", {{"a/cpu.max", "150000 50000"}, {"a/b/c/cpu.max", "800000 100000"}}), 3);
  const Files first = {{"cpu/cpu.cfs_quota_us", "400000"},
                       {"cpu/cpu.cfs_period_us", "100000"},
                       {"cpu/x/cpu.cfs_quota_us", "-1"},
                       {"cpu/x/cpu.cfs_period_us", "100000"}};
  EXPECT_EQ(quota("5:cpuset:/\n4:cpu,cpuacct:/docker/unseen\n0::/\n", first), 4);
  EXPECT_EQ(quota("4:cpuacct,cpu:/x\n", first), 4);
  EXPECT_EQ(quota("5:cpuset:/\n", first), 0);
}

}  // namespace
}  // namespace flexattn::test
