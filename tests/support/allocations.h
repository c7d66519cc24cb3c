#pragma once

#include <cstdint>
#include <functional>

namespace flexattn::test {

// How many heap allocations any thread makes during `call`, the OpenMP runtime's included.
std::int64_t count_allocations(const std::function<void()>& call);

}  // namespace flexattn::test
