#pragma once

// Whether the system has room for more threads or memory. OpenMP ends the process when it cannot
// start a thread, and oneDNN when it cannot place generated code, so their callers ask first.

#include <cstddef>

namespace flexattn {

// How many of `wanted` more threads, with OpenMP's stack size, can exist at once. It finds out by
// starting them, since limits on memory, mappings, a user's processes and a cgroup's all count.
int room_for_threads(int wanted);

// Whether `bytes` more of private memory can be mapped.
bool room_for_memory(std::size_t bytes);

}  // namespace flexattn
