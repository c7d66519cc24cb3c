#pragma once

// What a backend gives the dispatcher.

#include <cstddef>
#include <memory>
#include <string>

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

struct BackendEntry {
  Backend backend;
  BackendInfo (*info)();
  // Why it will not take the problem, or null if it will. `asked` says that the caller named it.
  const char* (*declines)(const Problem& problem, bool asked);
  std::unique_ptr<Executor> (*make_executor)();
  // Null only for a backend that declines every problem.
  void (*backward)(const Problem& problem, const Backward& call,
                   const Execution& execution) = nullptr;
};

}  // namespace flexattn::plan
