#pragma once

// The built-in kernels' packed layout, which is the same for every instruction set.
//
// Output features come in groups of kBlock. A group stores only its blocks that are not all zeros,
// side by side, and is cut into strips of kStrip features that follow each other in memory. A
// strip is [input feature][kStrip], or for bf16 [input feature / 2][kStrip][2], so a kernel reads
// it from end to end. The last block is padded with zeros to a multiple of kQuad input features,
// and the last group to all its strips.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "weights/source.h"

namespace flexattn::weights {

inline constexpr std::int64_t kStrip = 16;
inline constexpr std::int64_t kGroupStrips = kBlock / kStrip;
// A kernel's loop takes this many input features at a time: whole cache lines in every dtype.
inline constexpr std::int64_t kQuad = 4;
// How far ahead of its reads a kernel may point, even at the end of the last strip.
inline constexpr std::int64_t kLookAheadBytes = 1024;

// Consecutive stored blocks of one group.
struct Blocks {
  std::span<const std::int32_t> columns;  // Each one's place along the input features, in blocks.
  std::int64_t depth = 0;                 // Their input features in all, padding included.
  const std::byte* data = nullptr;        // Where they begin in the first strip.
  std::int64_t strip_bytes = 0;           // From one strip to the next.
};

class Strips {
 public:
  explicit Strips(const Source& source);

  std::int64_t groups() const { return std::ssize(groups_) - 1; }
  std::int64_t stored_blocks(std::int64_t group) const {
    return groups_[group + 1].first_block - groups_[group].first_block;
  }
  // At most `count` of a group's stored blocks, from number `first` on.
  Blocks blocks(std::int64_t group, std::int64_t first, std::int64_t count) const;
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
  void pack(const Source& source, std::int64_t group);

  std::int64_t out_features_;
  std::int64_t in_features_;
  DType dtype_;
  std::int64_t element_bytes_;
  std::int64_t stored_elements_ = 0;
  std::vector<Group> groups_;  // And one past the last.
  std::vector<std::int32_t> columns_;
  std::vector<float> scales_;
  std::shared_ptr<std::byte> memory_;
};

}  // namespace flexattn::weights
