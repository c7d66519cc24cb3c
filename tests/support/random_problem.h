#pragma once

#include <cstdint>

#include "support/problem.h"
#include "support/random.h"

namespace flexattn::test {

// Of any shape, dtype, layout, options and mods.
Problem random_problem(std::uint64_t seed);
Problem random_problem(std::uint64_t seed, const Shape& shape, Random& random);

// Gives `options` a selection for queries of these sizes. `keys_of` takes an index of the first.
void add_random_selection(AttentionOptions& options, Dims q_sizes, std::int64_t kv_heads,
                          const std::function<std::int64_t(std::int64_t)>& keys_of,
                          std::uint64_t seed);

}  // namespace flexattn::test
