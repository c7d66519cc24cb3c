#include "core/threads.h"

#include <cfenv>
#include <utility>

#include "core/check.h"
#include "core/team.h"
#include "core/user_pool.h"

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

}  // namespace

int thread_count(const Execution& execution) {
  require(execution.threads >= 0, "the thread count is negative: ", execution.threads);
  if (execution.threads > kMaxThreads) {
    fail(ErrorCode::limit_exceeded, "the thread count ", execution.threads,
         " is past the limit of ", kMaxThreads);
  }
  if (execution.pool == nullptr) {
    return execution.threads > 0 ? execution.threads : std::min(default_team_size(), kMaxThreads);
  }
  const int available = execution.pool->threads();
  require(available > 0, "the thread pool reports ", available, " threads");
  return std::min(available, execution.threads > 0 ? execution.threads : kMaxThreads);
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
  } else {
    run_on_team(threads, count, run, &job);
  }
}

}  // namespace flexattn
