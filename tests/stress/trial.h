#pragma once

// Runs a scenario once for each allocation that its calls make, with that allocation failing.

#include <fcntl.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <functional>
#include <optional>
#include <source_location>
#include <string>
#include <thread>

#include "core/check.h"
#include "dispatch/workspace.h"
#include "support/allocations.h"
#include "support/pools.h"
#include "support/problem.h"

namespace flexattn::test {

inline std::string bytes_of(std::initializer_list<Tensor> tensors) {
  std::string bytes;
  for (const Tensor& tensor : tensors) {
    const Tensor copy = tensor.to(tensor.dtype());
    bytes.append(static_cast<const char*>(copy.data()), copy.numel() * size_of(copy.dtype()));
  }
  return bytes;
}

// One run of a scenario.
class Trial {
 public:
  // Allocation number `allocation` of call number `call` fails. Both count from 0.
  struct Point {
    int call = -1;
    std::int64_t allocation = 0;
  };

  Trial(Point point, Shortage shortage, const Execution& target)
      : execution(target), point_(point), shortage_(shortage) {
    // Its tasks run on this thread, so their allocations fail too.
    execution.pool = &pool_;
  }

  // Returns what `call` does, which must allocate only inside the library. If this is the call
  // that fails, it must throw out_of_memory and leave what is watched as it was; or else succeed
  // without the memory. Then it is made again.
  template <class Call>
  auto operator()(const Call& call, std::source_location at = std::source_location::current()) {
    if constexpr (std::is_void_v<decltype(call())>) {
      attempt(std::cref(call), at);
    } else {
      std::optional<decltype(call())> result;
      attempt([&] { result.emplace(call()); }, at);
      return std::move(*result);
    }
  }

  // A call with a bad argument, which without memory may give either error.
  void refused(ErrorCode code, const std::function<void()>& call,
               std::source_location at = std::source_location::current()) {
    bool was_refused = false;
    attempt(
        [&] {
          try {
            call();
          } catch (const Error& thrown) {
            was_refused = thrown.code() == code;
            if (!was_refused) {
              throw;
            }
          }
        },
        at);
    EXPECT_TRUE(was_refused) << at.file_name() << ":" << at.line();
  }

  // What the calls that follow must leave alone if they fail.
  void watch(std::function<std::string()> state) { state_ = std::move(state); }
  // Results, which must be those of a run in which nothing fails.
  void record(const std::string& result) { results_ += result; }
  void record(std::initializer_list<Tensor> tensors) { results_ += bytes_of(tensors); }

  const std::string& results() const { return results_; }
  int calls() const { return calls_; }
  // Whether the call made that many allocations.
  bool reached() const { return reached_; }
  const std::source_location& place() const { return place_; }

  Execution execution;

 private:
  void attempt(const std::function<void()>& call, const std::source_location& at) {
    if (calls_++ != point_.call) {
      call();
      return;
    }
    place_ = at;
    const std::string before = state_();
    std::exception_ptr failure;
    {
      const FailingAllocations failing(point_.allocation, shortage_);
      try {
        call();
      } catch (...) {
        failure = std::current_exception();
      }
      reached_ = failing.has_failed();
    }
    if (!failure) {
      return;
    }
    try {
      std::rethrow_exception(failure);
    } catch (const Error& thrown) {
      EXPECT_EQ(thrown.code(), ErrorCode::out_of_memory) << thrown.what();
    } catch (const std::exception& thrown) {
      ADD_FAILURE() << "it threw no flexattn::Error, but " << thrown.what();
    }
    EXPECT_TRUE(state_() == before) << "the failed call changed something";
    call();
  }

  SerialPool pool_{3};
  Point point_;
  Shortage shortage_;
  std::function<std::string()> state_ = [] { return std::string(); };
  std::string results_;
  std::source_location place_;
  int calls_ = 0;
  bool reached_ = false;
};

// A scenario makes all of its objects anew, so that none has memory from an earlier run.
using Scenario = void (*)(Trial&);

// The heap, the mappings and the lowest unused file descriptor.
inline std::array<std::int64_t, 3> resources_in_use() {
  const int descriptor = dup(STDERR_FILENO);
  close(descriptor);
  return {live_heap_bytes(), live_mapped_bytes(), descriptor};
}

// On a new thread, whose buffers are too small, and are freed when it ends.
inline void on_a_new_thread(const std::function<void()>& body) {
  std::thread([&] {
    // glibc ends the process if it cannot note a thread_local's destructor, so that comes first.
    const Tensor page = Tensor::zeros(DType::f32, {1, 1, 1, 1});
    write_slots({page}, Tensor::zeros(DType::i32, {1}), Tensor::zeros(DType::f32, {1, 1, 1}), {},
                {.threads = 1});
    static_cast<void>(dispatch::Workspace({}, 1));
    static_cast<void>(system_info());  // So does LLVM's OpenMP, if it cannot note a new thread.
    EXPECT_NO_THROW(body());
  }).join();
}

// Fails every `stride`-th allocation of each call, and returns how many that was.
inline std::int64_t fail_in_turn(Scenario scenario, const Execution& execution, Shortage shortage,
                                 std::int64_t stride) {
  // LLVM's OpenMP passes a pool of teams from thread to thread, which grows with the first few.
  for (int thread = 0; thread < 8; ++thread) {
    on_a_new_thread([] {});
  }
  std::string expected;
  int calls = 0;
  on_a_new_thread([&] {
    Trial trial({}, shortage, execution);
    scenario(trial);
    expected = trial.results();
    calls = trial.calls();
  });
  EXPECT_NE(expected, "");

  std::int64_t failures = 0;
  for (int call = 0; call < calls; ++call) {
    bool reached = true;
    for (std::int64_t n = (call + (shortage.lasting ? 1 : 0)) % stride; reached; n += stride) {
      std::source_location place;
      const auto before = resources_in_use();
      on_a_new_thread([&] {
        Trial trial({call, n}, shortage, execution);
        scenario(trial);
        reached = trial.reached();
        place = trial.place();
        EXPECT_TRUE(trial.results() == expected) << "the results differ";
      });
      const auto after = resources_in_use();
      if (!testing::Test::HasFailure()) {
        EXPECT_EQ(after, before) << "heap bytes, mapped bytes or a descriptor leaked";
      }
      if (testing::Test::HasFailure()) {
        ADD_FAILURE_AT(place.file_name(), static_cast<int>(place.line()))
            << "that was with allocation " << n << " of call " << call << " failing"
            << (shortage.lasting ? ", and all after it" : "");
        return failures;
      }
      failures += reached ? 1 : 0;
    }
  }
  return failures;
}

}  // namespace flexattn::test
