#pragma once

// Which keys of a tile each query of a panel sees.

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "core/math.h"
#include "cpu/engines/tile_mask.h"
#include "cpu/mods/mod.h"
#include "plan/listing.h"

namespace flexattn::cpu {

// Walks the listed blocks of one panel, tile by tile. A panel may straddle any number of the
// mask's rows, and a tile any number of its columns.
class PanelVisibility {
 public:
  void start(const plan::Problem& problem, const plan::Listing& listing, const Panel& panel);

  // The first listed key from `key` on, or kMaxPosition. Forgets the blocks before `key`.
  std::int64_t seek(std::int64_t key);

  // `keys` runs from the start of a tile, which was the last seek's key or later. In partial
  // blocks the mod's actual values decide, so a tile shrinks to the keys that some query sees.
  void look(Span keys, const BoundMod& mod, std::byte* scratch, TileMask& mask);

 private:
  // Queries with the same runs.
  struct Group {
    std::uint64_t rows;
    plan::KeyRuns listed;
  };

  std::span<Group> groups() { return {groups_.data(), group_count_}; }

  using Bits = std::array<std::uint64_t, kTileKeys>;
  void hide_new_tokens(Span keys, Bits& full, Bits& partial) const;

  const plan::Problem* problem_;
  Panel panel_;
  // From this key on, a tree or a window over given positions may hide what the runs list.
  std::int64_t ruled_from_;
  std::size_t group_count_;
  std::array<Group, kMostPanelRows> groups_;
};

}  // namespace flexattn::cpu
