#include "core/memory.h"

#include <new>

#include "core/check.h"

namespace flexattn {

std::shared_ptr<std::byte> allocate(std::size_t bytes) {
  static constexpr std::align_val_t kAlignment{kCacheLine};
  return guarded([&] {
    auto* memory = static_cast<std::byte*>(::operator new(bytes, kAlignment, std::nothrow));
    if (memory == nullptr) {
      fail(ErrorCode::out_of_memory, "out of memory: could not allocate ", bytes, " bytes");
    }
    return std::shared_ptr<std::byte>(memory,
                                      [](std::byte* p) { ::operator delete(p, kAlignment); });
  });
}

}  // namespace flexattn
