#pragma once

// Thread pools of the kinds that a caller might supply.

#include <thread>
#include <vector>

#include "flexattn/execution.h"

namespace flexattn::test {

// Runs the tasks on the calling thread, last first. It allocates nothing.
class SerialPool : public ThreadPool {
 public:
  explicit SerialPool(int threads) : threads_(threads) {}

  int threads() const override { return threads_; }
  void run(int count, Task task, void* context) override {
    most_tasks_ = count > most_tasks_ ? count : most_tasks_;
    for (int index = count - 1; index >= 0; --index) {
      task(context, index);
    }
  }

  // The largest `count` that it was given.
  int most_tasks() const { return most_tasks_; }

 private:
  int threads_;
  int most_tasks_ = 0;
};

// Starts a thread for each task.
class SpawningPool : public ThreadPool {
 public:
  explicit SpawningPool(int threads) : threads_(threads) {}

  int threads() const override { return threads_; }
  void run(int count, Task task, void* context) override {
    std::vector<std::jthread> running;
    running.reserve(count);
    for (int index = 0; index < count; ++index) {
      running.emplace_back(task, context, index);
    }
  }

 private:
  int threads_;
};

}  // namespace flexattn::test
