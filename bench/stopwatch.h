#pragma once

#include <chrono>

namespace flexattn::bench {

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

template <class Body>
double seconds_of(const Body& body) {
  const Stopwatch watch;
  body();
  return watch.seconds();
}

}  // namespace flexattn::bench
