#pragma once

// Counts allocations, and makes them fail.

#include <cstdint>
#include <functional>

namespace flexattn::test {

// How many heap allocations any thread makes during `call`, the OpenMP runtime's included.
std::int64_t count_allocations(const std::function<void()>& call);

// What all threads have allocated and not yet freed.
std::int64_t live_heap_bytes();

// Of the whole process.
std::int64_t resident_bytes();

// The rest needs the program to link flexattn_failing_new.

// What the program's own code has mapped and not yet unmapped.
std::int64_t live_mapped_bytes();

// Which allocations can fail. A sanitizer keeps malloc to itself, so there it never does.
enum class Reach {
  new_alone,   // Every form of `new`.
  everything,  // And malloc in all its forms, and the program's own mmap.
  own_code,    // The same, but only where the program calls them, not its shared libraries.
};

struct Shortage {
  Reach reach = Reach::new_alone;
  bool lasting = false;  // After the first failure, all fail. Otherwise they work again.
};

// While it lives, this thread's allocations succeed so many times, and then fail. With -1 none do.
class FailingAllocations {
 public:
  explicit FailingAllocations(std::int64_t successes, Shortage shortage = {});
  FailingAllocations(const FailingAllocations&) = delete;
  FailingAllocations& operator=(const FailingAllocations&) = delete;
  ~FailingAllocations();

  bool has_failed() const { return has_failed_; }

  // For the allocators: whether the allocation that the code at `caller` asks for must fail.
  static bool refuses(const void* caller, bool is_new);
  // For `new`, which has asked already.
  static void* allocate(std::size_t bytes, std::size_t alignment);

 private:
  std::int64_t successes_;
  Shortage shortage_;
  bool has_failed_ = false;
};

}  // namespace flexattn::test
