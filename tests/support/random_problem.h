#pragma once

#include <cstdint>

#include "support/problem.h"
#include "support/random.h"

namespace flexattn::test {

// Of any shape, dtype, layout, options and mods.
Problem random_problem(std::uint64_t seed);
Problem random_problem(std::uint64_t seed, const Shape& shape, Random& random);

}  // namespace flexattn::test
