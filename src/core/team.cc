// libgomp keeps a team for each thread that opens a region. It ends the process if it cannot start
// one of the team's threads, and after a fork it waits for threads that the child does not have.

#include "core/team.h"

#include <fcntl.h>
#include <omp.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <memory>

#include "core/fork.h"
#include "core/room.h"
#include "core/waiting.h"

namespace flexattn {
namespace {

struct Job {
  int threads;
  int count;
  ThreadPool::Task task;
  void* context;
};

// What is known of the calling thread's team.
struct Team {
  int size = 1;
  Clock::time_point next_try = {};  // After a shortage, it does not try to grow before this.
};
constinit thread_local Team team;

void run_region(int size, const Job& job) {
  if (size == 1) {
    for (int index = 0; index < job.count; ++index) {
      job.task(job.context, index);
    }
    return;
  }
  // libgomp rebuilds its team, which allocates and starts threads, whenever the size changes.
  // So a short list runs on the whole team too, with the spare threads idle.
#pragma omp parallel num_threads(size)
  for (int index = omp_get_thread_num(); index < job.count; index += omp_get_num_threads()) {
    job.task(job.context, index);
  }
}

void grow_team(int wanted) {
  const GuardedLock lock(starting_threads);
  team.size = affordable_team(team.size, wanted);
  run_region(team.size, {});
  if (team.size < wanted) {
    team.next_try = Clock::now() + kShortage;
  }
}

void run_here(const Job& job) {
  const int wanted = std::min(job.threads, largest_team());
  if (omp_get_level() > 0) {
    // A region within another has one thread, or starts all of its own.
    const bool nests = omp_get_active_level() < omp_get_max_active_levels();
    run_region(nests ? affordable_team(1, wanted) : 1, job);
    return;
  }
  if (wanted > team.size && Clock::now() >= team.next_try) {
    grow_team(wanted);
  }
  team.size = std::min(team.size, wanted);
  run_region(team.size, job);
}

// A thread with a team of its own, which runs the regions of one whose team was lost in a fork.
class Deputy {
 public:
  void run(const Job& job) {
    if (!started_ && !start()) {
      run_region(1, job);
      return;
    }
    job_ = &job;
    posted_.post();
    done_.wait();
  }

 private:
  bool start() {
    const auto serve = [](void* given) -> void* {
      Deputy& self = *static_cast<Deputy*>(given);
      while (true) {
        self.posted_.wait();
        run_here(*self.job_);
        self.done_.post();
      }
    };
    const GuardedLock lock(starting_threads);
    pthread_t thread;
    started_ = affordable_team(1, 2) == 2 && pthread_create(&thread, nullptr, serve, this) == 0;
    return started_;
  }

  bool started_ = false;
  const Job* job_ = nullptr;
  Semaphore posted_;
  Semaphore done_;
};

// Linux sets PF_FORKNOEXEC in the ninth field of a process's stat. The second is a name in
// brackets.
bool forked_without_exec() {
  constexpr unsigned long kForkNoExec = 0x40;
  std::array<char, 256> stat{};
  const int file = open("/proc/self/stat", O_RDONLY | O_CLOEXEC);
  if (file < 0) {
    return false;
  }
  const char* field =
      read(file, stat.data(), stat.size() - 1) > 0 ? std::strrchr(stat.data(), ')') : nullptr;
  close(file);
  for (int number = 2; number < 9 && field != nullptr; ++number) {
    field = std::strchr(field + 1, ' ');
  }
  return field != nullptr && (std::strtoul(field, nullptr, 10) & kForkNoExec) != 0;
}

// The thread that forked is the child's main thread. If the library is loaded only in the child,
// nothing tells whether that thread had a team.
bool main_team_may_be_lost = forked_without_exec();
Deputy deputy;

bool team_may_be_lost() { return main_team_may_be_lost && syscall(SYS_gettid) == getpid(); }

// Ending the team before a fork, whoever started it, lets both processes start a new one. That
// serves the child's other users of OpenMP too, such as PyTorch.
constinit thread_local bool team_ended = false;

void end_team() {
  team_ended = !team_may_be_lost() && omp_pause_resource_all(omp_pause_soft) == 0;
  team = {};
}

void start_child() {
  main_team_may_be_lost = !team_ended;
  std::construct_at(&deputy);
}

const bool kSizeInEnvironment = std::getenv("OMP_NUM_THREADS") != nullptr;
const int kFirstSize = omp_get_max_threads();
const int kFirstCpus = omp_get_num_procs();

[[maybe_unused]] const int kRegistered = pthread_atfork(end_team, nullptr, start_child);

}  // namespace

int default_team_size() { return omp_get_max_threads(); }

bool team_size_was_chosen() {
  const int size = default_team_size();
  return kSizeInEnvironment || (size != kFirstSize && size != kFirstCpus);
}

bool openmp_is_in_charge() {
  return omp_get_proc_bind() != omp_proc_bind_false || omp_get_level() > 0;
}

void run_on_team(int threads, int count, ThreadPool::Task task, void* context) {
  const Job job{threads, count, task, context};
  if (team_may_be_lost()) [[unlikely]] {
    deputy.run(job);
  } else {
    run_here(job);
  }
}

}  // namespace flexattn
