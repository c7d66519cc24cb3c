#pragma once

#include <cstdint>

#include "support/problem.h"

namespace flexattn::test {

// Of any shape, dtype, layout, options and mods.
Problem random_problem(std::uint64_t seed);

}  // namespace flexattn::test
