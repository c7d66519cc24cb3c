#include "support/allocations.h"

#include <malloc.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstddef>
#include <cstdlib>
#include <fstream>
#include <utility>

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define FLEXATTN_SANITIZER_OWNS_MALLOC
#elif defined(__has_feature)
#if __has_feature(address_sanitizer) || __has_feature(thread_sanitizer)
#define FLEXATTN_SANITIZER_OWNS_MALLOC
#endif
#endif

namespace {

using flexattn::test::FailingAllocations;

// Relaxed, or ThreadSanitizer would take every two allocations for a synchronisation.
std::atomic<std::int64_t> allocations{0};
void add(std::atomic<std::int64_t>& counter, std::int64_t amount) {
  counter.fetch_add(amount, std::memory_order_relaxed);
}

thread_local FailingAllocations* failing = nullptr;

}  // namespace

// The linker puts these round the program's code.
extern "C" const char __executable_start[];
extern "C" const char etext[];

#ifdef FLEXATTN_SANITIZER_OWNS_MALLOC

extern "C" std::size_t __sanitizer_get_current_allocated_bytes();

// The sanitizers call this after each allocation, if a program defines it.
extern "C" void __sanitizer_malloc_hook(const volatile void* /*memory*/, std::size_t /*bytes*/) {
  add(allocations, 1);
}

std::int64_t flexattn::test::live_heap_bytes() {
  return static_cast<std::int64_t>(__sanitizer_get_current_allocated_bytes());
}

#else

namespace {

std::atomic<std::int64_t> heap_bytes{0};

std::int64_t size_of_block(void* memory) {
  return static_cast<std::int64_t>(malloc_usable_size(memory));
}

template <class Allocate>
void* watched(const void* caller, const Allocate& allocate) {
  add(allocations, 1);
  if (FailingAllocations::refuses(caller, false)) {
    errno = ENOMEM;
    return nullptr;
  }
  void* memory = allocate();
  add(heap_bytes, size_of_block(memory));
  return memory;
}

}  // namespace

std::int64_t flexattn::test::live_heap_bytes() { return heap_bytes; }

// Stand in front of glibc's allocator, which `new` uses too.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

void* __libc_malloc(std::size_t bytes);
void* __libc_calloc(std::size_t count, std::size_t bytes);
void* __libc_realloc(void* memory, std::size_t bytes);
void* __libc_memalign(std::size_t alignment, std::size_t bytes);
void __libc_free(void* memory);

void* malloc(std::size_t bytes) noexcept {
  return watched(__builtin_return_address(0), [&] { return __libc_malloc(bytes); });
}

void* calloc(std::size_t count, std::size_t bytes) noexcept {
  return watched(__builtin_return_address(0), [&] { return __libc_calloc(count, bytes); });
}

void* realloc(void* memory, std::size_t bytes) noexcept {
  return watched(__builtin_return_address(0), [&] {
    const std::int64_t before = size_of_block(memory);
    void* moved = __libc_realloc(memory, bytes);
    add(heap_bytes, moved != nullptr || bytes == 0 ? -before : 0);
    return moved;
  });
}

void* memalign(std::size_t alignment, std::size_t bytes) noexcept {
  return watched(__builtin_return_address(0), [&] { return __libc_memalign(alignment, bytes); });
}

void* aligned_alloc(std::size_t alignment, std::size_t bytes) noexcept {
  return watched(__builtin_return_address(0), [&] { return __libc_memalign(alignment, bytes); });
}

int posix_memalign(void** memory, std::size_t alignment, std::size_t bytes) noexcept {
  *memory = watched(__builtin_return_address(0), [&] { return __libc_memalign(alignment, bytes); });
  return *memory != nullptr ? 0 : ENOMEM;
}

void free(void* memory) noexcept {
  add(heap_bytes, -size_of_block(memory));
  __libc_free(memory);
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

#endif

namespace flexattn::test {

std::int64_t count_allocations(const std::function<void()>& call) {
  const std::int64_t before = allocations;
  call();
  return allocations - before;
}

std::int64_t resident_bytes() {
  std::int64_t size = 0;
  std::int64_t resident = 0;
  std::ifstream("/proc/self/statm") >> size >> resident;
  return resident * sysconf(_SC_PAGESIZE);
}

FailingAllocations::FailingAllocations(std::int64_t successes, Shortage shortage)
    : successes_(successes), shortage_(shortage) {
  failing = successes >= 0 ? this : nullptr;
}

FailingAllocations::~FailingAllocations() { failing = nullptr; }

bool FailingAllocations::refuses(const void* caller, bool is_new) {
  if (failing == nullptr) {
    return false;
  }
  const auto [reach, lasting] = failing->shortage_;
  const std::less<const void*> before;
  const bool is_own = !before(caller, __executable_start) && before(caller, etext);
  if ((reach == Reach::new_alone && !is_new) || (reach == Reach::own_code && !is_own)) {
    return false;
  }
  const bool fails = failing->has_failed_ ? lasting : failing->successes_-- == 0;
  failing->has_failed_ = failing->has_failed_ || fails;
  return fails;
}

void* FailingAllocations::allocate(std::size_t bytes, std::size_t alignment) {
  FailingAllocations* const paused = std::exchange(failing, nullptr);
  void* memory = nullptr;
  const int error = posix_memalign(&memory, alignment, bytes);
  failing = paused;
  return error == 0 ? memory : nullptr;
}

}  // namespace flexattn::test
