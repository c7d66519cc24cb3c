#pragma once

// Which weights dropout keeps. Nothing is stored: each pair has a number that is a hash of the seed
// and its position, so every backend, pass and thread finds the same ones.

#include <algorithm>
#include <cstdint>

namespace flexattn::plan {

struct Dropout {
  // A query has a salt of two words, the low one odd, and a key has one word. Both are strong
  // hashes, so a pair's number need cost only a multiply-add in 32 bits: low * key's word + high.
  //
  // The factors are those of Chris Wellons's hash lowbias32.
  static constexpr std::uint32_t kKeyStep = 0x9E3779B9;
  static constexpr std::uint32_t kFirstFactor = 0x7FEB352D;
  static constexpr std::uint32_t kSecondFactor = 0x846CA68B;

  Dropout() = default;
  Dropout(double chance, std::uint64_t given_seed)
      : seed(given_seed),
        threshold(static_cast<std::uint32_t>(std::min(chance * 0x1p32, 0x1p32 - 1))),
        factor(chance < 1 ? 1 / (1 - chance) : 0) {}

  bool defined() const { return threshold > 0; }

  // A step of SplitMix64 from `state`, `count` places on.
  static constexpr std::uint64_t mix(std::uint64_t state, std::int64_t count) {
    state += (static_cast<std::uint64_t>(count) + 1) * 0x9E3779B97F4A7C15;
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9;
    state = (state ^ state >> 27) * 0x94D049BB133111EB;
    return state ^ state >> 31;
  }

  std::uint64_t query_state() const { return mix(seed, 0); }
  std::uint64_t key_state() const { return mix(seed, 1); }

  std::uint64_t query_salt(std::int64_t b, std::int64_t h, std::int64_t q) const {
    return mix(mix(mix(query_state(), b), h), q) | 1;
  }

  static std::uint32_t key_word(std::uint64_t state, std::int64_t kv) {
    std::uint32_t x = static_cast<std::uint32_t>(state) + static_cast<std::uint32_t>(kv) * kKeyStep;
    x = (x ^ x >> 16) * kFirstFactor;
    x = (x ^ x >> 15 ^ static_cast<std::uint32_t>(state >> 32)) * kSecondFactor;
    return x ^ x >> 16;
  }

  bool keeps(std::uint64_t salt, std::int64_t kv) const {
    const auto high = static_cast<std::uint32_t>(salt >> 32);
    return static_cast<std::uint32_t>(salt) * key_word(key_state(), kv) + high >= threshold;
  }

  std::uint64_t seed = 0;
  std::uint32_t threshold = 0;  // The least number that is kept.
  double factor = 1;            // Of the kept weights.
};

}  // namespace flexattn::plan
