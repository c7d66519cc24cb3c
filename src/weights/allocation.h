#pragma once

#include <cstddef>
#include <memory>

namespace flexattn::weights {

// Zeroed memory for a packed weight, aligned to a cache line. Unless it is small it is mapped from
// the operating system, so that it is resident only once written and goes back when freed,
// whatever the allocator would keep. Throws Error(out_of_memory).
std::shared_ptr<std::byte> allocate_packed(std::size_t bytes);

}  // namespace flexattn::weights
