#pragma once

// Seeded inputs that are the same for any thread count.

#include <cstdint>
#include <vector>

#include "core/math.h"
#include "flexattn/execution.h"
#include "flexattn/tensor.h"

namespace flexattn::bench {

// Element `index` of the stream of random bits named `seed`.
constexpr std::uint64_t random_bits(std::uint64_t seed, std::uint64_t index) {
  std::uint64_t x = ((seed << 48) + index + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

// In [0, bound), for a positive bound.
constexpr std::int64_t random_below(std::uint64_t seed, std::uint64_t index, std::int64_t bound) {
  return static_cast<std::int64_t>(random_bits(seed, index) % static_cast<std::uint64_t>(bound));
}

// In (0, 1).
constexpr double random_uniform(std::uint64_t seed, std::uint64_t index) {
  return (static_cast<double>(random_bits(seed, index) >> 12) + 0.5) * 0x1p-52;
}

// `count` of `rows`: one from each of equal stretches, but the very last from the last.
std::vector<std::int64_t> sample_rows(std::int64_t rows, std::int64_t count);

// Throws if the machine has less memory than this. The system would grant it, and then kill the
// process that fills it.
void require_memory(double bytes);

// `[copies, sizes...]` of f32, bf16 or f16: equal copies of unit normal values. The execution's
// threads write them, so on a NUMA machine the pages lie where those threads are.
Tensor normal_copies(DType dtype, std::int64_t copies, const Dims& sizes, std::uint64_t seed,
                     const Execution& execution);

// The same for copies that need be equal only in the part `used` of `sizes[dim]`. They overlap,
// each starting that much further along `dim`, so one more copy takes only that much more memory.
Tensor overlapping_copies(DType dtype, std::int64_t copies, const Dims& sizes, int dim, Span used,
                          std::uint64_t seed, const Execution& execution);

inline Tensor normal(DType dtype, const Dims& sizes, std::uint64_t seed) {
  return normal_copies(dtype, 1, sizes, seed, {}).select(0, 0);
}

}  // namespace flexattn::bench
