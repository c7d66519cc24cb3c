#include "weights/allocation.h"

#include <cstring>

#include "core/mapping.h"
#include "core/memory.h"

namespace flexattn::weights {

std::shared_ptr<std::byte> allocate_packed(std::size_t bytes) {
  // Below this, rounding up to a page would waste too much, and mappings are limited in number.
  constexpr std::size_t kLeastMapped = std::size_t{128} << 10;
  constexpr std::size_t kLeastForHugePages = std::size_t{2} << 20;
  if (bytes >= kLeastMapped) {
    return map_memory(bytes, bytes >= kLeastForHugePages, "a frozen weight");
  }
  std::shared_ptr<std::byte> memory = allocate(bytes);
  std::memset(memory.get(), 0, bytes);
  return memory;
}

}  // namespace flexattn::weights
