#pragma once

// A weight in the packed layout of cpu/engines/linear_kernels.h.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "core/numa.h"
#include "cpu/engines/linear_kernels.h"
#include "weights/source.h"

namespace flexattn::weights {

using cpu::Blocks;
using cpu::kQuad;
using cpu::kStrip;

inline constexpr std::int64_t kGroupStrips = kBlock / kStrip;
// How far ahead of its reads a kernel may point, even at the end of the last strip.
inline constexpr std::int64_t kLookAheadBytes = 1024;

class Strips {
 public:
  explicit Strips(const Source& source);

  std::int64_t groups() const { return std::ssize(groups_) - 1; }
  std::int64_t stored_blocks(std::int64_t group) const {
    return groups_[group + 1].first_block - groups_[group].first_block;
  }
  // At most `count` of a group's stored blocks, from number `first` on.
  Blocks blocks(std::int64_t group, std::int64_t first, std::int64_t count) const {
    count = std::min(count, stored_blocks(group) - first);
    const std::int64_t strip_bytes =
        (groups_[group + 1].offset - groups_[group].offset) / kGroupStrips;
    const std::int64_t start = first * kBlock * row_bytes();
    return {.columns = std::span(columns_).subspan(groups_[group].first_block + first, count),
            .depth = std::min(count * kBlock, (strip_bytes - start) / row_bytes()),
            .data = memory_.get() + groups_[group].offset + start,
            .strip_bytes = strip_bytes};
  }
  // Where the groups on each NUMA node end, as in WorkQueues.
  std::span<const std::int64_t> node_ends() const { return node_ends_; }
  // The bytes of one input feature in a strip.
  std::int64_t row_bytes() const { return kStrip * element_bytes_; }
  // One for each output feature, or null.
  const float* scales() const { return scales_.empty() ? nullptr : scales_.data(); }

  std::size_t bytes() const;
  std::int64_t stored_elements() const { return stored_elements_; }
  // Writes the row-major f32 values, scales applied.
  void unpack(float* values) const;

 private:
  struct Group {
    std::int64_t first_block;  // In `columns_`.
    std::int64_t offset;       // In `memory_`.
  };

  // Where an element lies in its block's part of a strip, in elements.
  std::int64_t position(std::int64_t lane, std::int64_t input) const;
  void spread_over_nodes();
  void pack(const Source& source, std::int64_t group);

  std::int64_t out_features_;
  std::int64_t in_features_;
  DType dtype_;
  std::int64_t element_bytes_;
  std::int64_t stored_elements_ = 0;
  std::vector<Group> groups_;  // And one past the last.
  std::vector<std::int64_t> node_ends_;
  std::vector<std::int32_t> columns_;
  std::vector<float> scales_;
  std::shared_ptr<std::byte> memory_;
};

}  // namespace flexattn::weights
