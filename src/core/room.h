#pragma once

// Whether the system has room for more threads or memory. OpenMP ends the process when it cannot
// start a thread, and oneDNN when it cannot place generated code, so their callers ask first.

#include <chrono>
#include <cstddef>
#include <mutex>

namespace flexattn {

// More threads than this only take turns.
int largest_team();

// The size for a team of `size` threads that should be `wanted`. In a shortage it leaves half of
// the room to the rest of the program, and the team should not ask again for kShortage.
int affordable_team(int size, int wanted);
inline constexpr std::chrono::seconds kShortage{1};

// Held from finding room for threads until they have started, so that two teams do not count on the
// same room.
inline constinit std::mutex starting_threads;

// Whether `bytes` more of private memory can be mapped.
bool room_for_memory(std::size_t bytes);

}  // namespace flexattn
