#pragma once

#include <cstdint>

namespace flexattn::test {

// While it lives, `new` on this thread succeeds so many times, fails once, and then works again.
class FailingNew {
 public:
  explicit FailingNew(std::int64_t successes);
  FailingNew(const FailingNew&) = delete;
  FailingNew& operator=(const FailingNew&) = delete;
  ~FailingNew();
};

}  // namespace flexattn::test
