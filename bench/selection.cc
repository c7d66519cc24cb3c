#include "bench/selection.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "bench/inputs.h"
#include "core/check.h"

namespace flexattn::bench {

std::int64_t Selecting::visible_keys(std::int64_t position) const {
  return std::min(position / block, count - 1) * block + position % block + 1;
}

Tensor Selecting::draw(std::int64_t first_position, std::int64_t tokens, std::uint64_t seed) const {
  std::vector<std::int32_t> entries(tokens * heads * count, -1);
  std::vector<std::int32_t> earlier;
  for (std::int64_t row = 0; row < tokens * heads; ++row) {
    const std::int64_t own = (first_position + row / heads) / block;
    const auto known = static_cast<std::int32_t>(earlier.size());
    earlier.resize(own);
    std::iota(earlier.begin() + known, earlier.end(), known);
    entries[row * count] = static_cast<std::int32_t>(own);
    for (std::int64_t i = 0; i < std::min(own, count - 1); ++i) {
      std::swap(earlier[i], earlier[i + random_below(seed, row * count + i, own - i)]);
      entries[row * count + i + 1] = earlier[i];
    }
  }
  return Tensor(std::move(entries)).view({tokens, heads, count});
}

std::string to_string(const Selecting& selecting) {
  return selecting.defined()
             ? concat("; ", selecting.count, " selected blocks of ", selecting.block)
             : "";
}

}  // namespace flexattn::bench
