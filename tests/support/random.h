#pragma once

#include <cstdint>
#include <initializer_list>

namespace flexattn::test {

// Seeded numbers that are the same with every standard library, which <random>'s distributions
// are not. The generator is SplitMix64.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed) {}

  std::uint64_t next() {
    std::uint64_t bits = state_ += 0x9E3779B97F4A7C15;
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
    return bits ^ (bits >> 31);
  }

  // Both ends included.
  std::int64_t between(std::int64_t low, std::int64_t high) {
    return low + static_cast<std::int64_t>(next() % static_cast<std::uint64_t>(high - low + 1));
  }
  bool one_in(std::int64_t n) { return between(1, n) == 1; }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[next() % choices.size()];
  }

  // In [0, 1).
  double uniform() { return static_cast<double>(next() >> 11) * 0x1p-53; }
  // Bell-shaped, with mean 0 and variance 1.
  double bell() {
    const double first = uniform();
    const double second = uniform();
    return 2 * (first + second + uniform()) - 3;
  }

 private:
  std::uint64_t state_;
};

}  // namespace flexattn::test
