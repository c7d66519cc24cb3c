#pragma once

// The checked arguments of FrozenWeight::freeze, which a provider packs from.

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "core/convert.h"
#include "core/math.h"
#include "cpu/engines/linear_kernels.h"
#include "flexattn/linear.h"

namespace flexattn::weights {

// The side of the blocks that are left out if they hold only zeros. The grid starts at the first
// element of the stacked parts, and its last blocks may be smaller.
using cpu::kBlock;

// The features of one block, along a dimension that has `size`.
constexpr Span block_span(std::int64_t block, std::int64_t size) {
  return {block * kBlock, std::min((block + 1) * kBlock, size)};
}

// The stacked parts as one `[out_features, in_features]` matrix of the stored dtype. It borrows
// them, converts only what is asked for, and is safe to read from many threads.
class Source {
 public:
  // Checks everything, and reads the parts to find the scales and the blocks of zeros.
  Source(std::span<const Tensor> parts, const FreezeOptions& options);

  std::int64_t out_features() const { return ends_.back(); }
  std::int64_t in_features() const { return in_features_; }
  // How it is to be stored: f32, bf16, f16 or i8.
  DType dtype() const { return dtype_; }
  Isa isa() const { return isa_; }
  // The threads that pack it.
  ThreadPool* pool() const { return pool_; }
  int threads() const { return threads_; }

  // For i8, what each output feature's stored values are multiplied by. Otherwise empty.
  std::span<const float> scales() const;

  bool has_zero_blocks() const;
  bool is_zero_block(std::int64_t block_row, std::int64_t block_column) const {
    return zero_[block_row * ceil_div(in_features_, kBlock) + block_column] != 0;
  }

  // Writes `columns` of output feature `row` to `to`, contiguous and in dtype(). Call it within
  // parallel_for, which sets the rounding mode.
  void read(std::int64_t row, Span columns, void* to) const;

 private:
  Line line(std::int64_t row, std::int64_t column) const;
  void take_scales(const Tensor& scales);
  void find_scales();
  void check_range() const;
  void find_zero_blocks();

  std::span<const Tensor> parts_;
  std::vector<std::int64_t> ends_;  // The output feature after each part.
  std::int64_t in_features_ = 0;
  DType dtype_ = DType::f32;
  Isa isa_;
  ThreadPool* pool_;
  int threads_;
  std::vector<float> scales_;  // If the parts or the stored values are i8.
  std::vector<std::uint8_t> zero_;
};

}  // namespace flexattn::weights
