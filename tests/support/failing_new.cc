// Lets FailingAllocations reach `new` and mmap. Only the programs that need it link this, since
// with it ASan no longer checks that each `delete` fits its `new`.

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstddef>
#include <cstdlib>
#include <new>

#include "core/math.h"
#include "support/allocations.h"

namespace {

using flexattn::test::FailingAllocations;

void* try_allocate(const void* caller, std::size_t bytes, std::align_val_t alignment = {}) {
  if (FailingAllocations::refuses(caller, true)) {
    return nullptr;
  }
  return FailingAllocations::allocate(
      std::max<std::size_t>(bytes, 1),
      std::max(static_cast<std::size_t>(alignment), alignof(std::max_align_t)));
}

void* or_throw(void* memory) { return memory != nullptr ? memory : throw std::bad_alloc(); }

std::atomic<std::int64_t> mapped_bytes{0};

std::int64_t whole_pages(std::size_t bytes) {
  return flexattn::round_up(static_cast<std::int64_t>(bytes), sysconf(_SC_PAGESIZE));
}

}  // namespace

// Sanitizers supply each form separately, so every one that shares a `delete` is replaced. Without
// a sanitizer, the forms for arrays call these.
void* operator new(std::size_t bytes) {
  return or_throw(try_allocate(__builtin_return_address(0), bytes));
}
void* operator new(std::size_t bytes, std::align_val_t alignment) {
  return or_throw(try_allocate(__builtin_return_address(0), bytes, alignment));
}
void* operator new(std::size_t bytes, const std::nothrow_t&) noexcept {
  return try_allocate(__builtin_return_address(0), bytes);
}
void* operator new(std::size_t bytes, std::align_val_t alignment, const std::nothrow_t&) noexcept {
  return try_allocate(__builtin_return_address(0), bytes, alignment);
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t) noexcept { std::free(memory); }
void operator delete(void* memory, std::align_val_t) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t, std::align_val_t) noexcept { std::free(memory); }

// The linker's --wrap sends the program's own calls here.
extern "C" {

decltype(mmap) __real_mmap;
decltype(munmap) __real_munmap;

void* __wrap_mmap(void* at, std::size_t bytes, int protection, int flags, int file, off_t offset) {
  if (FailingAllocations::refuses(__builtin_return_address(0), false)) {
    errno = ENOMEM;
    return MAP_FAILED;
  }
  void* pages = __real_mmap(at, bytes, protection, flags, file, offset);
  mapped_bytes += pages != MAP_FAILED ? whole_pages(bytes) : 0;
  return pages;
}

int __wrap_munmap(void* pages, std::size_t bytes) {
  const int result = __real_munmap(pages, bytes);
  mapped_bytes -= result == 0 ? whole_pages(bytes) : 0;
  return result;
}

}  // extern "C"

std::int64_t flexattn::test::live_mapped_bytes() { return mapped_bytes; }
