#pragma once

// Hashes that find accidental differences between ranks. Unlike std::hash, they are the same in
// every process.

#include <array>
#include <cstdint>
#include <cstring>
#include <string_view>

namespace flexattn::mpi {

constexpr std::uint64_t hash_next(std::uint64_t hash, std::uint64_t value) {
  hash = (hash + value + 1) * 0x9E3779B97F4A7C15;
  hash = (hash ^ (hash >> 32)) * 0xD6E8FEB86659FD93;
  return hash ^ (hash >> 29);
}

// Four chains run side by side, as tables may be large.
inline std::uint64_t hash_bytes(std::string_view bytes) {
  using Words = std::array<std::uint64_t, 4>;
  Words chains{};
  const auto add = [&](const Words& words) {
    chains = {hash_next(chains[0], words[0]), hash_next(chains[1], words[1]),
              hash_next(chains[2], words[2]), hash_next(chains[3], words[3])};
  };
  std::uint64_t hash = bytes.size();
  for (Words words; bytes.size() >= sizeof(words); bytes.remove_prefix(sizeof(words))) {
    std::memcpy(words.data(), bytes.data(), sizeof(words));
    add(words);
  }
  Words last{};
  bytes.copy(reinterpret_cast<char*>(last.data()), bytes.size());
  add(last);
  for (const std::uint64_t chain : chains) {
    hash = hash_next(hash, chain);
  }
  return hash;
}

}  // namespace flexattn::mpi
