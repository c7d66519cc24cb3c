#pragma once

#include <algorithm>
#include <cstdint>

#include "core/math.h"

namespace flexattn::cpu {

// The keys that one token has selected, laid end to end. Kernels count those, and only what reads
// memory or runs a mod needs the request's own numbers. Without blocks the two are the same.
struct KeyMap {
  const std::int32_t* blocks = nullptr;  // Ascending.
  std::uint32_t block = 1;
  Span present = {};  // The keys before these have left the window, and none comes after.

  bool defined() const { return blocks != nullptr; }

  // The request's keys that the first of `keys`, and those after it in its block, stand for.
  Span first_stretch(Span keys) const {
    if (!defined() || keys.empty()) {
      return keys;
    }
    const auto key = static_cast<std::uint32_t>(keys.begin);
    const std::uint32_t index = block == 1 ? key : key / block;
    const std::int64_t start = std::int64_t{blocks[index]} * block;
    const std::int64_t first = start + (key - index * block);
    return {first, std::min(first + keys.size(), start + block)};
  }

  std::int64_t real(std::int64_t key) const { return first_stretch({key, key + 1}).begin; }
};

}  // namespace flexattn::cpu
