#pragma once

// Hashes that find accidental differences between ranks. Unlike std::hash, they are the same in
// every process.

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string_view>

namespace flexattn::mpi {

constexpr std::uint64_t hash_next(std::uint64_t hash, std::uint64_t value) {
  hash = (hash + value + 1) * 0x9E3779B97F4A7C15;
  hash = (hash ^ (hash >> 32)) * 0xD6E8FEB86659FD93;
  return hash ^ (hash >> 29);
}

inline std::uint64_t hash_bytes(std::string_view bytes) {
  std::uint64_t hash = bytes.size();
  for (std::size_t at = 0; at < bytes.size(); at += sizeof(hash)) {
    std::uint64_t word = 0;
    std::memcpy(&word, bytes.data() + at, std::min(sizeof(word), bytes.size() - at));
    hash = hash_next(hash, word);
  }
  return hash;
}

}  // namespace flexattn::mpi
