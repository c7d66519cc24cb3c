#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace flexattn {

inline constexpr std::size_t kCacheLine = 64;

// As __builtin_prefetch names them.
enum class CacheLevel : std::uint8_t { l2 = 2, l1 = 3 };

// GCC takes a function that only prefetches for one without effects, and drops its calls. The empty
// statement is an effect.
template <CacheLevel kLevel = CacheLevel::l1>
[[gnu::always_inline]] inline void prefetch(const void* address) {
  __builtin_prefetch(address, 0, static_cast<int>(kLevel));
  asm volatile("");
}

// Takes the line from any other core's cache.
[[gnu::always_inline]] inline void prefetch_to_write(const void* address) {
#ifdef __x86_64__
  asm volatile("prefetchw %0" : : "m"(*static_cast<const char*>(address)));
#else
  __builtin_prefetch(address, 1);
  asm volatile("");
#endif
}

// Uninitialised memory aligned to a cache line. Throws Error(out_of_memory).
std::shared_ptr<std::byte> allocate(std::size_t bytes);

// Hands out consecutive cache-line-aligned pieces of one buffer. With no buffer it only counts, so
// the code that lays a workspace out is also the code that sizes it.
class Arena {
 public:
  Arena() = default;
  explicit Arena(std::byte* base) : base_(base) {}

  template <class T>
  T* take(std::int64_t count) {
    const std::size_t offset = used_;
    used_ += (static_cast<std::size_t>(count) * sizeof(T) + kCacheLine - 1) & ~(kCacheLine - 1);
    return base_ != nullptr ? reinterpret_cast<T*>(base_ + offset) : nullptr;
  }

  std::size_t used() const { return used_; }

 private:
  std::byte* base_ = nullptr;
  std::size_t used_ = 0;
};

}  // namespace flexattn
