#include "core/crew.h"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <csignal>
#include <memory>
#include <new>
#include <vector>

#include "core/fork.h"
#include "core/memory.h"
#include "core/numa.h"
#include "core/room.h"
#include "core/thread_own.h"
#include "core/user_pool.h"
#include "core/waiting.h"

namespace flexattn {
namespace {

// A helper stays awake for this long after its last task, as the next call is often near.
constexpr std::chrono::milliseconds kAwake{2};
// Waking a thread takes the waker microseconds, so each wakes a few, and those wake the others.
constexpr int kWakes = 3;

constinit thread_local bool in_task = false;

// A bit for each thread of a crew. The caller has the first.
using Bits = std::array<std::atomic<std::uint64_t>, kMaxThreads / 64>;

std::uint64_t bit_of(int index) { return std::uint64_t{1} << (index % 64); }
bool has(const Bits& bits, int index) { return (bits[index / 64] & bit_of(index)) != 0; }
// Whether it was this call that cleared the bit.
bool take(Bits& bits, int index) {
  return (bits[index / 64].fetch_and(~bit_of(index)) & bit_of(index)) != 0;
}

// Helper i runs task i, so that it finds its scratch memory in its cache.
class Crew {
 public:
  Crew() { helpers_.reserve(largest_team()); }
  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;
  ~Crew() {
    stopping_ = true;
    ++jobs_;
    for (const auto& helper : helpers_) {
      helper->alarm.post();
    }
    for (const auto& helper : helpers_) {
      pthread_join(helper->thread, nullptr);
    }
  }

  int size() const { return static_cast<int>(helpers_.size()) + 1; }
  bool lost_in_fork() const { return depth_ != fork_depth(); }

  void grow(int wanted) {
    if (wanted <= size() || Clock::now() < next_try_) {
      return;
    }
    next_try_ = Clock::now() + kShortage;
    const GuardedLock lock(starting_threads);
    const int affordable = affordable_team(size(), wanted);
    const std::vector<int> nodes = nodes_for_threads(affordable);
    while (size() < affordable && start_helper(nodes[size()])) {
    }
    if (size() == wanted) {
      next_try_ = {};
    }
  }

  void run(int count, ThreadPool::Task task, void* context) {
    const int shared = std::min(count, size());
    const int words = (shared + 63) / 64;
    task_ = task;
    context_ = context;
    words_ = words;
    unfinished_ = shared - 1;
    for (int word = 0; word < words; ++word) {
      const std::uint64_t all = shared >= 64 * (word + 1) ? ~std::uint64_t{0} : bit_of(shared) - 1;
      unclaimed_[word] = word == 0 ? all - 1 : all;
    }
    ++jobs_;
    wake_some();
    task(context, 0);
    for (int index = shared; index < count; ++index) {
      task(context, index);
    }
    int own = 0;
    for (int word = 0; word < words; ++word) {
      for (std::uint64_t left = unclaimed_[word].exchange(0); left != 0; left &= left - 1, ++own) {
        task(context, 64 * word + std::countr_zero(left));
      }
    }
    if (!spin_for(kPatience, [&] { return unfinished_ == own; }) &&
        unfinished_.fetch_add(kCallerAsleep - own) != own) {
      done_.wait();
    }
  }

 private:
  static constexpr int kCallerAsleep = 2 * kMaxThreads;

  struct Helper {
    Crew* crew = nullptr;
    int index = 0;
    int node = 0;
    pthread_t thread = {};
    Semaphore alarm;
  };

  bool start_helper(int node) {
    auto helper = std::make_unique<Helper>();
    helper->crew = this;
    helper->index = size();
    helper->node = node;
    const auto serve = [](void* given) -> void* {
      Helper& self = *static_cast<Helper*>(given);
      self.crew->serve(self);
      return nullptr;
    };
    // Signals to the process are for the program's own threads.
    sigset_t blocked;
    sigset_t before;
    sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGPROF}) {
      sigdelset(&blocked, fault);
    }
    pthread_sigmask(SIG_BLOCK, &blocked, &before);
    const bool started = pthread_create(&helper->thread, nullptr, serve, helper.get()) == 0;
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    if (started) {
      alarms_[helper->index] = &helper->alarm;
      helpers_.push_back(std::move(helper));
    }
    return started;
  }

  // A helper offers its core to others between jobs. So where it shares one, it loses it then, and
  // not in the middle of a task, for which the caller would have to wait.
  void serve(Helper& self) {
    in_task = true;
    join_node(self.node);
    std::uint32_t seen = 0;
    for (auto bedtime = Clock::now() + kAwake; !stopping_; sched_yield()) {
      if (glance([&] { return jobs_ != seen; })) {
        seen = jobs_;
        if (has(unclaimed_, self.index) && take(unclaimed_, self.index)) {
          work(self.index);
          bedtime = Clock::now() + kAwake;
          continue;
        }
      }
      if (Clock::now() > bedtime) {
        sleep(self);
        bedtime = Clock::now() + kAwake;
      }
    }
  }

  void work(int index) {
    wake_some();
    task_(context_, index);
    if (unfinished_.fetch_sub(1) == kCallerAsleep + 1) {
      done_.post();
    }
  }

  // Whoever clears a helper's bit in `asleep_` wakes it.
  void sleep(Helper& self) {
    asleep_[self.index / 64] |= bit_of(self.index);
    if (!has(unclaimed_, self.index) || !take(asleep_, self.index)) {
      self.alarm.wait();
    }
  }

  void wake_some() {
    int woken = 0;
    for (int word = 0; word < words_; ++word) {
      for (std::uint64_t wanted = asleep_[word]; woken < kWakes && wanted != 0;
           wanted &= wanted - 1) {
        wanted &= unclaimed_[word];
        if (wanted == 0) {
          break;
        }
        if (const int index = 64 * word + std::countr_zero(wanted); take(asleep_, index)) {
          alarms_[index]->post();
          ++woken;
        }
      }
    }
  }

  // Only the caller uses these.
  std::vector<std::unique_ptr<Helper>> helpers_;
  std::uint32_t depth_ = fork_depth();
  Clock::time_point next_try_;

  std::vector<Semaphore*> alarms_ = std::vector<Semaphore*>(largest_team());
  Semaphore done_;
  // The job. A helper may read it from claiming its task until finishing it.
  alignas(kCacheLine) ThreadPool::Task task_ = nullptr;
  void* context_ = nullptr;
  int words_ = 0;
  std::atomic<std::uint32_t> jobs_ = 0;
  std::atomic<bool> stopping_ = false;
  alignas(kCacheLine) Bits unclaimed_ = {};
  alignas(kCacheLine) Bits asleep_ = {};
  alignas(kCacheLine) std::atomic<int> unfinished_ = 0;
};

class OwnCrew {
 public:
  OwnCrew() = default;
  OwnCrew(const OwnCrew&) = delete;
  OwnCrew& operator=(const OwnCrew&) = delete;
  ~OwnCrew() { forget_if_lost(); }

  // Null if there is no memory for one.
  Crew* of_size(int threads) {
    forget_if_lost();
    try {
      if (crew_ == nullptr) {
        crew_ = std::make_unique<Crew>();
      }
      crew_->grow(std::min(threads, largest_team()));
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): fewer threads do the work.
    }
    return crew_.get();
  }

 private:
  // The child of a fork has none of the helpers, and so cannot join them.
  void forget_if_lost() {
    if (crew_ != nullptr && crew_->lost_in_fork()) {
      [[maybe_unused]] const Crew* lost = crew_.release();
    }
  }

  std::unique_ptr<Crew> crew_;
};

}  // namespace

void run_on_crew(int threads, int count, ThreadPool::Task task, void* context) {
  OwnCrew* const own = in_task ? nullptr : thread_own<OwnCrew>();
  Crew* const crew = own != nullptr ? own->of_size(threads) : nullptr;
  if (crew == nullptr) {
    for (int index = 0; index < count; ++index) {
      task(context, index);
    }
    return;
  }
  in_task = true;
  crew->run(count, task, context);
  in_task = false;
}

bool in_crew_task() { return in_task; }

}  // namespace flexattn
