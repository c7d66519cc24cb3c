#pragma once

// The micro-kernels of frozen weights. Rows of x are the broadcast operand, and output features
// are lanes, so nothing is reduced across lanes: every kernel sums in the same order.

#include <array>
#include <cstddef>
#include <cstdint>

#include "weights/strips.h"

namespace flexattn::weights {

// Of a kernel on vectors, and of any.
inline constexpr int kMostVectorRows = 6;
inline constexpr int kMostTileRows = 32;
// The rows of x that are staged together for AMX.
inline constexpr int kAmxBand = 16;

// A few rows of x against some blocks of one group.
struct Tile {
  // The first row, in x's first block. x is staged in blocks, and padded with zeros.
  const float* x = nullptr;
  std::int64_t x_block_step = 0;  // In 32-bit words.
  std::int64_t x_band_step = 0;
  std::int64_t rows = 0;
  Blocks weight;
  std::int64_t features = 0;  // Of the group. The kernel may compute all kBlock.
  // after = before + the products. Both are [row][kBlock], and may be the same.
  const float* before = nullptr;
  float* after = nullptr;

  // What to request from memory meanwhile: Kernel::fetches times per kQuad input features, the
  // kernel fetches `ahead` in each strip and moves on by `ahead_step` bytes.
  const std::byte* ahead = nullptr;
  std::int64_t ahead_strip_bytes = 0;
  std::int64_t ahead_step = 0;
};

struct Kernel {
  void (*run)(const Tile& tile) = nullptr;
  int fetches = 0;
};

// For one stored dtype. Vector kernels are indexed by their rows, less one.
struct Kernels {
  DType x_dtype = DType::f32;  // As it is staged.
  int tile_rows = 0;           // The most that a kernel takes.
  int row_grain = 1;           // Fewer rows take as long as this many. It reads them all.
  // Long enough that adding a tile to its totals costs little, and short enough for L1 to hold the
  // tile's rows. The documented error bound depends on it.
  std::int64_t chunk_blocks = 4;
  // If there is one, it takes every tile, and the caller must hold AmxRegisters.
  Kernel amx = {};
  // For few rows. They read the weight as it is stored.
  std::array<Kernel, kMostVectorRows> streaming = {};
  // For many rows, so there are only the two tallest. They read what `widen` wrote, if there is
  // one, and fetch the next rows of x, for which its buffer has room.
  std::array<Kernel, kMostVectorRows> reusing = {};
  // Writes the strips that hold `features` as f32, one after another.
  void (*widen)(const Blocks& blocks, std::int64_t features, float* to) = nullptr;

  bool on_amx() const { return amx.run != nullptr; }
  Kernel for_tile(std::int64_t rows, bool reuse) const {
    return on_amx() ? amx : (reuse ? reusing : streaming)[rows - 1];
  }
};

const Kernels& kernels_for(Isa isa, DType weight, DType x);

}  // namespace flexattn::weights
