#include "bench/inputs.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

#include "core/check.h"
#include "core/threads.h"

namespace flexattn::bench {
namespace {

// Values are drawn from a table, four for each random word, which fills memory about as fast as
// it can be written.
constexpr int kIndexBits = 16;
constexpr std::int64_t kTableSize = std::int64_t{1} << kIndexBits;
constexpr std::int64_t kDrawsPerWord = 64 / kIndexBits;

// Each value comes with its negative, so the mean is exactly zero.
const Tensor& normal_table() {
  static const Tensor table = [] {
    std::vector<float> values(kTableSize);
    for (std::int64_t i = 0; i < kTableSize; i += 2) {
      const double radius = std::sqrt(-2 * std::log(random_uniform(0, i)));
      const double angle = 2 * std::numbers::pi * random_uniform(0, i + 1);
      values[i] = static_cast<float>(radius * std::cos(angle));
      values[i + 1] = -values[i];
    }
    return Tensor(std::move(values));
  }();
  return table;
}

// `range` begins at a multiple of kDrawsPerWord.
template <class T>
void draw(const void* table, std::uint64_t seed, Span range, void* values) {
  std::uint64_t bits = 0;
  for (std::int64_t i = range.begin; i < range.end; ++i) {
    bits = i % kDrawsPerWord == 0 ? random_bits(seed, i) : bits >> kIndexBits;
    static_cast<T*>(values)[i] = static_cast<const T*>(table)[bits % kTableSize];
  }
}

Dims prepend(std::int64_t first, const Dims& rest) {
  Dims all{first};
  for (const std::int64_t value : rest) {
    all.push_back(value);
  }
  return all;
}

}  // namespace

std::vector<std::int64_t> sample_rows(std::int64_t rows, std::int64_t count) {
  std::vector<std::int64_t> samples(count);
  for (std::int64_t i = 0; i < count; ++i) {
    samples[i] = i * rows / count + random_below(4, i, rows / count);
  }
  samples.back() = rows - 1;
  return samples;
}

void require_memory(double bytes) {
  const auto installed = std::int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE);
  if (bytes > static_cast<double>(installed)) {
    fail(ErrorCode::out_of_memory, "the tensors need ", std::ceil(bytes / 1e6),
         " MB, and the machine has ", installed / 1000000);
  }
}

Tensor normal_copies(DType dtype, std::int64_t copies, const Dims& sizes, std::uint64_t seed,
                     const Execution& execution) {
  Tensor all = Tensor::empty(dtype, prepend(copies, sizes));
  const Tensor table = normal_table().to(dtype);

  constexpr std::int64_t kChunk = std::int64_t{1} << 18;
  const std::int64_t count = all.numel() / copies;
  const std::int64_t chunks = ceil_div(count, kChunk);
  const auto element = static_cast<std::int64_t>(size_of(dtype));
  auto* const base = static_cast<std::byte*>(all.mutable_data());
  const auto fill = element == 4 ? draw<float> : draw<std::uint16_t>;
  parallel_for(execution.pool, thread_count(execution), copies * chunks,
               [&](std::int64_t item, int) {
                 const std::int64_t begin = item % chunks * kChunk;
                 fill(table.data(), seed, {begin, std::min(begin + kChunk, count)},
                      base + item / chunks * count * element);
               });
  return all;
}

Tensor overlapping_copies(DType dtype, std::int64_t copies, const Dims& sizes, int dim, Span used,
                          std::uint64_t seed, const Execution& execution) {
  if (copies == 1 || used.size() == sizes[dim]) {
    return normal_copies(dtype, copies, sizes, seed, execution);
  }
  Dims longer = sizes;
  longer[dim] += (copies - 1) * used.size();
  const Tensor all = normal_copies(dtype, 1, longer, seed, execution).select(0, 0);
  const Tensor values = all.slice(dim, used.begin, used.end).to(dtype);
  for (std::int64_t copy = 1; copy < copies; ++copy) {
    const Span part = used.shifted(copy * used.size());
    all.slice(dim, part.begin, part.end).copy_from(values);
  }
  const Dims strides = prepend(used.size() * all.stride(dim), all.strides());
  return {all.data(), dtype, prepend(copies, sizes), {.strides = strides, .owner = all.owner()}};
}

}  // namespace flexattn::bench
