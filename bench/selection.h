#pragma once

// Random selections of keys, and the work that they leave.

#include <cstdint>
#include <string>

#include "flexattn/tensor.h"

namespace flexattn::bench {

// Each query has the block of its own position, and others from before it. It sees none of the keys
// after itself, which a workload's mask must see to.
struct Selecting {
  std::int64_t heads = 0;  // That choose apart. 0 for no selection.
  std::int64_t count = 0;
  std::int64_t block = 1;

  bool defined() const { return heads > 0; }
  std::int64_t visible_keys(std::int64_t position) const;
  // i32 [tokens, heads, count], in random order, for queries from `first_position` on.
  Tensor draw(std::int64_t first_position, std::int64_t tokens, std::uint64_t seed) const;
};

// For example "; 8 selected blocks of 64", or nothing.
std::string to_string(const Selecting& selecting);

// Timed runs take turns at so many selections.
inline constexpr std::int64_t kSelections = 7;

}  // namespace flexattn::bench
