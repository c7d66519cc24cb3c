// A pool that returns too early calls a task when its caller's frame is gone. So a task's context
// is no pointer, but the number of a door that is never freed, and which of the door's openings it
// belongs to.

#include "core/user_pool.h"

#include <array>
#include <atomic>
#include <cstdint>
#include <thread>

#include "core/memory.h"

namespace flexattn {
namespace {

class Job {
 public:
  Job(int count, ThreadPool::Task task, void* context)
      : count_(count), task_(task), context_(context) {}

  void run_unless_started(int index) {
    if (index < 0 || index >= count_) {
      return;
    }
    const std::uint64_t bit = std::uint64_t{1} << (index % 64);
    if ((started_[index / 64].fetch_or(bit) & bit) == 0) {
      task_(context_, index);
    }
  }

 private:
  int count_;
  ThreadPool::Task task_;
  void* context_;
  std::array<std::atomic<std::uint64_t>, kMaxThreads / 64> started_ = {};
};

// A door's state and a task's context have the opening above these bits. In them the state counts
// the tasks inside, and the context has the door's number.
constexpr std::uint64_t kOpening = std::uint64_t{1} << 16;

struct alignas(kCacheLine) Door {
  std::atomic<Job*> job = nullptr;
  std::atomic<std::uint64_t> state = 0;
};
constinit std::array<Door, 1024> doors;

void enter(void* context, int index) noexcept {
  const auto ticket = reinterpret_cast<std::uintptr_t>(context);
  Door& door = doors[ticket % doors.size()];
  if (door.state.fetch_add(1) / kOpening == ticket / kOpening) {
    door.job.load()->run_unless_started(index);
  }
  door.state.fetch_sub(1);
}

// Lets tasks reach `job` while it lives.
class Opening {
 public:
  explicit Opening(Job& job) {
    for (Door& door : doors) {
      Job* none = nullptr;
      if (door.job == nullptr && door.job.compare_exchange_strong(none, &job)) {
        door_ = &door;
        break;
      }
    }
  }
  Opening(const Opening&) = delete;
  Opening& operator=(const Opening&) = delete;
  ~Opening() {
    if (door_ == nullptr) {
      return;
    }
    door_->state += kOpening;
    while (door_->state % kOpening != 0) {
      std::this_thread::yield();
    }
    door_->job = nullptr;
  }

  // Null if every door is in use.
  void* ticket() const {
    const std::uint64_t bits = door_ != nullptr ? door_->state / kOpening * kOpening +
                                                      doors.size() + (door_ - doors.data())
                                                : 0;
    return reinterpret_cast<void*>(bits);  // NOLINT(performance-no-int-to-ptr)
  }

 private:
  Door* door_ = nullptr;
};

}  // namespace

void run_on_pool(ThreadPool& pool, int count, ThreadPool::Task task, void* context) {
  Job job(count, task, context);
  if (const Opening opening(job); opening.ticket() != nullptr) {
    pool.run(count, enter, opening.ticket());
  }
  for (int index = 0; index < count; ++index) {
    job.run_unless_started(index);
  }
}

}  // namespace flexattn
