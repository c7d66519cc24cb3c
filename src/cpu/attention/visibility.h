#pragma once

// Which keys of a tile each query of a panel sees.

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "core/math.h"
#include "cpu/attention/selected_blocks.h"
#include "cpu/engines/tile_mask.h"
#include "cpu/mods/mod.h"
#include "plan/listing.h"

namespace flexattn::cpu {

// From this key on, a tree or a window over given positions may hide what the runs list.
inline std::int64_t first_ruled_key(const plan::Problem& problem, const plan::Request& request) {
  return problem.trees || (request.placed && problem.window > 0) ? request.first_new_key()
                                                                 : kMaxPosition;
}

// Keys that a panel sees, and leaves out. Those that do not fit stay in.
class DroppedKeys {
 public:
  // In ascending order.
  void add(Span keys) {
    if (count_ > 0 && spans_[count_ - 1].end == keys.begin) {
      spans_[count_ - 1].end = keys.end;
    } else if (!keys.empty() && count_ < spans_.size()) {
      spans_[count_++] = keys;
    }
  }

  bool empty() const { return count_ == 0; }

  // The first key from `key` on that is not among them.
  std::int64_t past(std::int64_t key) const {
    for (const Span keys : std::span(spans_).first(count_)) {
      key = keys.contains({key, key + 1}) ? keys.end : key;
    }
    return key;
  }

 private:
  std::size_t count_ = 0;
  std::array<Span, 8> spans_;
};

// Walks the listed blocks of one panel, tile by tile. A panel may straddle any number of the
// mask's rows, and a tile any number of its columns.
class PanelVisibility {
 public:
  void start(const plan::Problem& problem, const plan::Listing& listing, const Panel& panel);

  // After `start`, and before the first `seek`.
  void drop(const DroppedKeys& keys) { dropped_.emplace(keys); }

  // Likewise, for a panel whose rows each have their own blocks among the request's keys.
  void select(const SelectedBlocks& selected);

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

  std::int64_t seek_listed(std::int64_t key);

  using Bits = std::array<std::uint64_t, kTileKeys>;
  bool sees_all(Span keys, const BoundMod& mod);
  Span mark_listed(Span keys, const BoundMod& mod, std::uint64_t* full, std::uint64_t* partial);
  Span mark_kept(Span keys, const BoundMod& mod, std::uint64_t* full, std::uint64_t* partial) const;
  void hide_new_tokens(Span keys, std::uint64_t* full, std::uint64_t* partial) const;
  std::int64_t seek_selected(std::int64_t key);
  void hide_unselected(Span keys, Bits& full, Bits& partial) const;

  const plan::Problem* problem_;
  const plan::Listing* listing_;
  Panel panel_;
  Span kept_;
  std::int64_t ruled_from_;
  std::optional<DroppedKeys> dropped_;
  std::int64_t selected_block_;  // 0 unless `select` was called.
  std::size_t group_count_;
  std::array<Group, kMostPanelRows> groups_;
  // What is left of each row's blocks.
  struct Choices {
    const std::int32_t* next;
    const std::int32_t* end;
  };
  std::array<Choices, kMostPanelRows> choices_;
};

}  // namespace flexattn::cpu
