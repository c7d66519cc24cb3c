#include "core/threads.h"

#include <cfenv>
#include <utility>

#include "core/check.h"
#include "core/cpus.h"
#include "core/crew.h"
#include "core/team.h"
#include "core/user_pool.h"
#include "core/waiting.h"

namespace flexattn {
namespace {

// The rounding mode and the treatment of subnormals. On x86 the one register that matters is far
// quicker to reach than the whole environment.
#ifdef __x86_64__
using FloatControl = unsigned;
constexpr FloatControl kIeeeControl = 0x1F80;

FloatControl exchange_float_control(FloatControl control) {
  const FloatControl before = __builtin_ia32_stmxcsr();
  __builtin_ia32_ldmxcsr(control);
  return before;
}
#else
using FloatControl = std::optional<std::fenv_t>;
constexpr FloatControl kIeeeControl;

FloatControl exchange_float_control(const FloatControl& control) {
  std::fenv_t before;
  std::fegetenv(&before);
  std::fesetenv(control ? &*control : FE_DFL_ENV);
  return before;
}
#endif

constinit std::atomic<DefaultThreads> default_threads = DefaultThreads::crew;

bool uses_openmp() { return default_threads != DefaultThreads::crew || openmp_is_in_charge(); }

// A team of another size than the program's own would be rebuilt in each call.
int default_thread_count() {
  const int team = std::min(default_team_size(), kMaxThreads);
  if (team_size_was_chosen() || default_threads != DefaultThreads::crew) {
    return team;
  }
  const int cpus = openmp_is_in_charge() ? team : std::max(CpuSet::usable().count(), 1);
  return std::min({team, cpus, cpu_quota().value_or(team)});
}

// A region has stalled if the caller waited for the others longer than it worked, and for as long
// as the system lets another process keep a core.
void run_on_team_while_prompt(int threads, int count, ThreadPool::Task task, void* context) {
  constexpr std::chrono::microseconds kStall{1500};
  constexpr std::chrono::milliseconds kClose{50};
  constexpr std::chrono::seconds kAway{2};
  static constinit thread_local std::array<Clock::time_point, 2> stalls = {};
  static constinit thread_local Clock::time_point back = {};

  const Clock::time_point start = Clock::now();
  if (start < back) {
    run_on_crew(threads, count, task, context);
    return;
  }
  struct Watched {
    ThreadPool::Task task;
    void* context;
    Clock::time_point first_done;
  } watched{task, context, start};
  const ThreadPool::Task run = [](void* given, int index) noexcept {
    Watched& self = *static_cast<Watched*>(given);
    self.task(self.context, index);
    if (index == 0) {
      self.first_done = Clock::now();
    }
  };
  run_on_team(threads, count, run, &watched);
  const Clock::time_point end = Clock::now();
  if (end - watched.first_done > std::max<Clock::duration>(kStall, watched.first_done - start)) {
    back = start - stalls[0] < kClose ? end + kAway : back;
    stalls = {stalls[1], end};
  }
}

}  // namespace

void set_default_threads(DefaultThreads threads) { default_threads = threads; }

void use_openmp_threads(bool use) {
  set_default_threads(use ? DefaultThreads::openmp : DefaultThreads::crew);
}

int thread_count(const Execution& execution) {
  require(execution.threads >= 0, "the thread count is negative: ", execution.threads);
  if (execution.threads > kMaxThreads) {
    fail(ErrorCode::limit_exceeded, "the thread count ", execution.threads,
         " is past the limit of ", kMaxThreads);
  }
  if (execution.pool == nullptr) {
    return execution.threads > 0 ? execution.threads : default_thread_count();
  }
  const int available = execution.pool->threads();
  require(available > 0, "the thread pool reports ", available, " threads");
  return std::min(available, execution.threads > 0 ? execution.threads : kMaxThreads);
}

int most_threads(const Execution& execution) {
  const bool is_default = execution.threads == 0 && execution.pool == nullptr;
  return is_default ? std::min(default_team_size(), kMaxThreads) : thread_count(execution);
}

void run_tasks(ThreadPool* pool, int threads, int count, ThreadPool::Task task, void* context) {
  std::pair job(task, context);
  const ThreadPool::Task run = [](void* given, int index) noexcept {
    const FloatControl before = exchange_float_control(kIeeeControl);
    const auto [function, argument] = *static_cast<decltype(job)*>(given);
    function(argument, index);
    exchange_float_control(before);
  };
  if (count <= 0) {
    return;
  }
  if (pool != nullptr) {
    run_on_pool(*pool, count, run, &job);
  } else if (count == 1) {
    run(&job, 0);
  } else if (!uses_openmp() || in_crew_task()) {
    run_on_crew(threads, count, run, &job);
  } else if (default_threads == DefaultThreads::openmp_while_prompt && !openmp_is_in_charge()) {
    run_on_team_while_prompt(threads, count, run, &job);
  } else {
    run_on_team(threads, count, run, &job);
  }
}

}  // namespace flexattn
