#pragma once

#include <cstdint>
#include <thread>

namespace flexattn::test {

// What the library really asked of MPI, seen through the profiling interface.
struct Traffic {
  std::int64_t bytes_sent = 0;
  int longest = 0;
  bool in_flight = false;
  std::int64_t polls = 0;
  std::int64_t polls_by_other_threads = 0;
  std::int64_t collective_numbers = 0;
  std::thread::id caller = std::this_thread::get_id();
};
inline Traffic traffic;

}  // namespace flexattn::test
