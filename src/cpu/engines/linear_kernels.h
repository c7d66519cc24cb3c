#pragma once

// The micro-kernels of frozen weights. Rows of x are the broadcast operand, and output features
// are lanes, so nothing is reduced across lanes: every kernel sums in the same order.
//
// The packed layout is the same for every engine. Output features come in groups of kBlock. A group
// stores only its blocks that are not all zeros, side by side, and is cut into strips of kStrip
// features that follow each other in memory. A strip is [input feature][kStrip], or for bf16 [input
// feature / 2][kStrip][2], so a kernel reads it from end to end. The last block is padded with
// zeros to a multiple of kQuad input features, and the last group to all its strips.

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "cpu/engines/registers.h"
#include "flexattn/dtype.h"

namespace flexattn::cpu {

inline constexpr std::int64_t kBlock = 64;
inline constexpr std::int64_t kStrip = 16;
// A kernel's loop takes this many input features at a time: whole cache lines in every dtype.
inline constexpr std::int64_t kQuad = 4;

// Consecutive stored blocks of one group.
struct Blocks {
  std::span<const std::int32_t> columns;  // Each one's place along the input features, in blocks.
  std::int64_t depth = 0;                 // Their input features in all, padding included.
  const std::byte* data = nullptr;        // Where they begin in the first strip.
  std::int64_t strip_bytes = 0;           // From one strip to the next.
};

// Of a kernel on vectors, and of any.
inline constexpr int kMostVectorRows = 6;
inline constexpr int kMostTileRows = 32;
// The rows of x that are staged together for a matrix unit.
inline constexpr int kBandRows = 16;

// A few rows of x against some blocks of one group.
struct LinearTile {
  // The first row, in x's first block. x is staged in blocks, and padded with zeros.
  const float* x = nullptr;
  std::int64_t x_block_step = 0;  // In 32-bit words.
  std::int64_t x_band_step = 0;
  std::int64_t rows = 0;
  Blocks weight;
  bool widened = false;       // Whether that is what `widen` wrote.
  std::int64_t features = 0;  // Of the group. The kernel may compute all kBlock.
  // after = before + the products. Both are [row][kBlock], and may be the same.
  const float* before = nullptr;
  float* after = nullptr;

  // What to request from memory meanwhile: `fetches` times per kQuad input features, the
  // kernel fetches `ahead` in each strip and moves on by `ahead_step` bytes.
  const std::byte* ahead = nullptr;
  std::int64_t ahead_strip_bytes = 0;
  std::int64_t ahead_step = 0;
};

struct LinearKernel {
  void (*run)(const LinearTile& tile) = nullptr;
  int fetches = 0;
};

// For one stored dtype. Vector kernels are indexed by their rows, less one.
struct LinearKernels {
  DType x_dtype = DType::f32;  // As it is staged.
  int tile_rows = 0;           // The most that a kernel takes.
  int row_grain = 1;           // Fewer rows take as long as this many. It reads them all.
  // Long enough that adding a tile to its totals costs little, and short enough for L1 to hold the
  // tile's rows. The documented error bound depends on it.
  std::int64_t chunk_blocks = 4;
  const Registers* registers = nullptr;
  // A matrix unit's. If there is one, it takes every tile, and x is staged in bands.
  LinearKernel banded = {};
  // For few rows. They read the weight as it is stored.
  std::array<LinearKernel, kMostVectorRows> streaming = {};
  // For many rows, so there are only the two tallest. They read what `widen` wrote, if there is
  // one, and fetch the next rows of x, for which its buffer has room.
  std::array<LinearKernel, kMostVectorRows> reusing = {};
  // Writes the strips that hold `features` in `x_dtype`, one after another.
  void (*widen)(const Blocks& blocks, std::int64_t features, float* to) = nullptr;

  bool in_bands() const { return banded.run != nullptr; }
  LinearKernel for_tile(std::int64_t rows, bool reuse) const {
    return in_bands() ? banded : (reuse ? reusing : streaming)[rows - 1];
  }
};

}  // namespace flexattn::cpu
