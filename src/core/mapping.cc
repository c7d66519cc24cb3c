#include "core/mapping.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>

#include "core/check.h"

namespace flexattn {

std::size_t system_page_bytes() { return static_cast<std::size_t>(sysconf(_SC_PAGESIZE)); }

std::shared_ptr<std::byte> map_memory(std::size_t bytes, bool huge, std::string_view purpose) {
  constexpr std::size_t kHugePage = std::size_t{2} << 20;
  const std::size_t page = system_page_bytes();
  const std::size_t size = (bytes + page - 1) / page * page;
  const std::size_t slack = huge ? kHugePage : 0;
  void* mapped =
      mmap(nullptr, size + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) {
    fail(ErrorCode::out_of_memory, "out of memory: could not map ", size, " bytes for ", purpose);
  }
  auto* start = static_cast<std::byte*>(mapped);
  if (huge) {
    // The slack goes back, or a huge page could make it resident.
    const std::size_t before = -reinterpret_cast<std::uintptr_t>(mapped) % kHugePage;
    if (before > 0) {
      munmap(start, before);
    }
    start += before;
    munmap(start + size, slack - before);
#ifdef MADV_HUGEPAGE
    madvise(start, size, MADV_HUGEPAGE);  // Only advice: the memory works without.
#endif
  }
  return {start, [size](std::byte* memory) { munmap(memory, size); }};
}

void discard_memory(std::span<std::byte> memory) {
  const std::size_t page = system_page_bytes();
  const std::size_t before = -reinterpret_cast<std::uintptr_t>(memory.data()) % page;
  if (memory.size() >= before + page) {
    // It fails for locked memory, which then stays.
    madvise(memory.data() + before, (memory.size() - before) / page * page, MADV_DONTNEED);
  }
}

}  // namespace flexattn
