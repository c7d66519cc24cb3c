#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string_view>

namespace flexattn {

// The size of the operating system's pages.
std::size_t system_page_bytes();

// Zeroed memory from the operating system: it costs nothing until it is written, and goes back
// when it is freed. With `huge`, as much of it as fills huge pages asks for them. `bytes` is
// positive. Throws Error(out_of_memory), whose message names `purpose`.
std::shared_ptr<std::byte> map_memory(std::size_t bytes, bool huge, std::string_view purpose);

// Gives back the system's pages that lie wholly in a part of such memory. They read as zeros again.
void discard_memory(std::span<std::byte> memory);

}  // namespace flexattn
