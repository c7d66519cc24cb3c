#pragma once

// The memory of the backward pass.

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "core/memory.h"
#include "cpu/attention/backward_regroup.h"
#include "cpu/attention/exp_sum.h"
#include "cpu/attention/visibility.h"
#include "cpu/engines/backward_loops.h"
#include "cpu/mods/backward.h"

namespace flexattn::cpu {

inline constexpr std::int64_t kMostBlockRows = 128;

inline Matrix rows_from(Matrix matrix, std::int64_t row) {
  return {matrix.data + row * matrix.pitch, matrix.pitch};
}

// A strip is at most this many neighbouring blocks of one head. They share each staged tile of
// keys.
inline constexpr std::int64_t kStripBlocks = 4;

// The sizes of the buffers. Pitches and sizes are in 32-bit words.
struct BackwardSizes {
  BackwardSizes() = default;
  BackwardSizes(const plan::Problem& problem, const BackwardLoops& loops, bool regroups);

  // The queries of a block are summed in registers before they are added to a dK or dV.
  std::int64_t block_panels = 0;
  std::int64_t strip_panels = 0;
  std::int64_t qk_pitch = 0;
  std::int64_t v_pitch = 0;
  std::int64_t tile_words = 0;
  // The most rows of a block whose queries are regrouped for each tile, and their choices. Or 0.
  std::int64_t regrouped_rows = 0;
  std::int64_t tile_choices = 0;
};

// Running gradients, with a row for each key.
struct KeySums {
  KeySums(Arena& arena, const BackwardSizes& sizes, std::int64_t count);

  KeySums from(std::int64_t key) const;

  Matrix keys;
  Matrix values;
};

// One thread's memory.
struct BackwardScratch {
  struct PanelWork {
    alignas(kCacheLine) std::array<float, kMostPanelRows> lse;
    alignas(kCacheLine) std::array<float, kMostPanelRows> delta;
    std::array<float, kMostPanelRows> pivots;
    std::array<ExpSum, kMostPanelRows> measured;
    std::array<Query, kMostPanelRows> queries;
    Panel panel;
    bool packed;
    bool has_pivots;
    std::uint64_t live;    // A bit for each query whose lse is not -inf.
    std::uint64_t spoilt;  // And for each whose dO is not finite.
    PanelVisibility visibility;
    TileMask mask;
  };
  // Q or dO of a strip's panels, in both layouts.
  struct PackedRows {
    float* panels;
    float* summed;
    std::int64_t pitch;
    std::int64_t words;  // Of one panel, in either.
  };

  // `mod` may be null.
  BackwardScratch(Arena& arena, const BackwardSizes& sizes, const BackwardLoops& loops,
                  std::int64_t mod_bytes, const CompiledBackward* mod, std::int64_t own_keys);

  PanelWork* panels;
  PackedRows queries{};
  PackedRows d_outs{};
  Matrix keys;
  Matrix values;
  Matrix summed_keys;
  float* weights;    // A tile for each panel of a block.
  float* gradients;  // Likewise.
  float* spare_tile;
  float* spare_rows;
  float* query_sums;
  float* regrouped_sums;  // dQ, with a row for each token of the block.
  TileChoice* choices;
  KeySums tile_sums;
  KeySums own_sums;
  std::byte* mods;
  std::optional<ModBackward::Scratch> mod_backward;
};

}  // namespace flexattn::cpu
