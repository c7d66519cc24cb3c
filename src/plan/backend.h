#pragma once

// What a backend gives the dispatcher.

#include <cstddef>
#include <memory>
#include <string>

#include "expr/differentiate.h"
#include "flexattn/execution.h"
#include "plan/problem.h"

namespace flexattn::plan {

// A backend's part of one plan.
class Executor {
 public:
  virtual ~Executor() = default;

  // Called again for each new problem, so that memory can be reused. `problem` stays in place and
  // unchanged until then.
  virtual void prepare(const Problem& problem, const Execution& execution) = 0;

  virtual std::size_t workspace_bytes() const = 0;

  // Safe from many threads at once. `workspace` is aligned to a cache line and holds anything.
  // For tensors on a GPU it is that GPU's memory, or null if the caller gave none.
  virtual void run(const Arguments& arguments, std::byte* workspace) const = 0;

  virtual std::string explain() const = 0;
};

struct Backward;
struct BackwardGoal;

// The same for a backward plan. Its workspace is host memory.
class BackwardExecutor {
 public:
  virtual ~BackwardExecutor() = default;

  virtual void prepare(const Problem& problem, const BackwardGoal& goal,
                       const expr::Derivative& derivative, const Execution& execution) = 0;
  virtual std::size_t workspace_bytes() const = 0;
  virtual void run(const Backward& call, std::byte* workspace) const = 0;
  virtual std::string explain() const = 0;
};

// For a backend that does all its planning in each run.
template <void (*kRun)(const Problem&, const Backward&, const Execution&)>
std::unique_ptr<BackwardExecutor> make_unplanned_backward() {
  class Unplanned final : public BackwardExecutor {
    void prepare(const Problem& problem, const BackwardGoal& /*goal*/,
                 const expr::Derivative& /*derivative*/, const Execution& execution) override {
      problem_ = &problem;
      execution_ = execution;
    }
    std::size_t workspace_bytes() const override { return 0; }
    void run(const Backward& call, std::byte* /*workspace*/) const override {
      kRun(*problem_, call, execution_);
    }
    std::string explain() const override { return {}; }

    const Problem* problem_ = nullptr;
    Execution execution_;
  };
  return std::make_unique<Unplanned>();
}

struct BackendEntry {
  Backend backend;
  BackendInfo (*info)();
  // Why it will not take the problem, or null if it will. `asked` says that the caller named it.
  const char* (*declines)(const Problem& problem, bool asked);
  std::unique_ptr<Executor> (*make_executor)();
  // Null only for a backend that declines every problem.
  std::unique_ptr<BackwardExecutor> (*make_backward)() = nullptr;
};

}  // namespace flexattn::plan
