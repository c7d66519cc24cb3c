#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "cpu/attention/visibility.h"

namespace flexattn::cpu {

struct KeyTile {
  std::int64_t first = 0;  // Where the tile starts in the request.
  Span seen;               // From there, the keys that some panel sees.
  Span next;  // The listed keys of the next tile, in the request. Empty after the last.
};

// Visits the tiles in which some panel sees a key. A panel's State has a `visibility`, and a `mask`
// that this sets for each tile.
template <class State>
class TileWalker {
 public:
  // The tiles lie on a grid from `origin`.
  TileWalker(std::span<State> panels, Span keys, std::int64_t origin, const BoundMod& mask_mod,
             std::byte* mod_scratch)
      : panels_(panels), end_(keys.end), origin_(origin), mod_(mask_mod), scratch_(mod_scratch) {
    tile_.next = listed_tile(keys.begin);
  }

  // Null after the last.
  const KeyTile* next() {
    while (!tile_.next.empty()) {
      tile_.first = tile_start(tile_.next.begin);
      tile_.seen = {kTileKeys, 0};
      for (State& panel : panels_) {
        panel.visibility.look({tile_.first, tile_.next.end}, mod_, scratch_, panel.mask);
        tile_.seen = panel.mask.empty() ? tile_.seen : hull(tile_.seen, panel.mask.hull());
      }
      tile_.next = listed_tile(tile_.first + kTileKeys);
      if (!tile_.seen.empty()) {
        return &tile_;
      }
    }
    return nullptr;
  }

 private:
  std::int64_t tile_start(std::int64_t key) const {
    return origin_ + round_down(key - origin_, kTileKeys);
  }

  // The listed keys of the first tile from `from` on that has any.
  Span listed_tile(std::int64_t from) {
    std::int64_t listed = end_;
    for (State& panel : panels_) {
      listed = std::min(listed, panel.visibility.seek(from));
    }
    return {listed, std::min(tile_start(listed) + kTileKeys, end_)};
  }

  std::span<State> panels_;
  std::int64_t end_;
  std::int64_t origin_;
  const BoundMod& mod_;
  std::byte* scratch_;
  KeyTile tile_;
};

}  // namespace flexattn::cpu
