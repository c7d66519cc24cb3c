#pragma once

#include <algorithm>
#include <cstdint>

#include "core/math.h"
#include "core/memory.h"
#include "weights/strips.h"

namespace flexattn::weights {

// Where x is staged, in words. Vector kernels take [block][row][kBlock], and a matrix unit whole
// tiles: [row / 16][block][2][row % 16][kBlock / 2].
struct StagedRows {
  std::int64_t band_rows;
  std::int64_t band_step;
  std::int64_t block_step;
  std::int64_t piece;        // The input features that lie together,
  std::int64_t piece_words;  // and their size.

  static StagedRows for_vectors(std::int64_t rows, DType dtype) {
    const std::int64_t words = dtype == DType::f32 ? kBlock : kBlock / 2;
    // The spare line keeps a row's blocks in different cache sets.
    return {std::max<std::int64_t>(rows, 1), 0,
            rows * words + std::int64_t{kCacheLine / sizeof(float)}, kBlock, words};
  }
  static StagedRows in_bands(std::int64_t in_features) {
    constexpr std::int64_t kStep = cpu::kBandRows * kBlock / 2;
    return {cpu::kBandRows, ceil_div(in_features, kBlock) * kStep, kStep, kBlock / 2, kBlock / 4};
  }

  std::int64_t at(std::int64_t row) const {
    return row / band_rows * band_step + row % band_rows * piece_words;
  }
};

}  // namespace flexattn::weights
