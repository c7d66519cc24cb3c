#pragma once

// The least and greatest element in a part of a table.

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>

#include "core/math.h"
#include "expr/table.h"

namespace flexattn::expr {

// An integer or a boolean is its own key. Floats have keys in their order, with NaN the greatest.
// The default is the extent of no elements.
struct Extent {
  std::int64_t min = std::numeric_limits<std::int64_t>::max();
  std::int64_t max = std::numeric_limits<std::int64_t>::min();

  void add(Extent other) {
    min = std::min(min, other.min);
    max = std::max(max, other.max);
  }
  bool operator==(const Extent&) const = default;
};

double float_of_key(std::int64_t key);

// A tree of extents over the elements of a table that lie one after another, in row-major order
// once its broadcast dimensions are left out. It owns no memory.
class TableSummary {
 public:
  // How many extents summarize `count` > 0 elements. They take under 0.3 of the elements' bytes,
  // and under 5 MiB.
  static std::int64_t storage_size(DType dtype, std::int64_t count);

  TableSummary() = default;
  TableSummary(const void* data, DType dtype, std::int64_t count, Extent* storage);

  // Exact, in logarithmic time. `offsets` is not empty.
  Extent query(Span offsets) const;
  Extent whole() const { return *levels_[level_count_ - 1]; }

 private:
  const void* data_ = nullptr;
  DType dtype_ = DType::i32;
  int leaf_shift_ = 0;  // An extent of the first level covers 2^leaf_shift_ elements.
  int level_count_ = 0;
  std::array<const Extent*, 8> levels_{};
};

// The extent of the elements with indices in `box`, which has one span per dimension, inside the
// table and not empty. With a summary there is always an answer: exact if the box crosses at most
// 1024 lines of the last dimension, and otherwise perhaps too wide. Without one the elements are
// scanned, unless there are more than `scan_limit`.
std::optional<Extent> extent_of(const Table& table, std::span<const Span> box,
                                std::int64_t scan_limit);

}  // namespace flexattn::expr
