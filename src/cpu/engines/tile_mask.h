#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "cpu/engines/tiles.h"

namespace flexattn::cpu {

// Which keys of a tile each query of a panel sees.
// Keys are counted from the start of their tile.
struct TileMask {
  using SegmentList = std::array<Span, kTileKeys / kKeyGroup / 2>;

  Span hiding;  // Whole groups of keys, outside which no pair within the segments is hidden.
  // If any is: the hull of the groups that each kHalfPanel rows see.
  std::array<Span, 2> halves;
  int segment_count = 0;
  // The keys worth computing. They start at multiples of kKeyGroup, and end at one or at the last
  // key that there is.
  SegmentList segment_list;
  std::array<std::uint64_t, kTileKeys> visible;  // A bit per query. Set only if it hides.

  bool hides() const { return !hiding.empty(); }
  std::span<const Span> segments() const {
    return {segment_list.data(), static_cast<std::size_t>(segment_count)};
  }
  std::span<const Span> segments_within(Span keys, SegmentList& room) const {
    std::size_t count = 0;
    for (const Span segment : segments()) {
      room[count] = segment.intersect(keys);
      count += room[count].empty() ? 0 : 1;
    }
    return {room.data(), count};
  }
  // A bit for each pair of keys that `segments` touch.
  static std::uint64_t pairs_of(std::span<const Span> segments) {
    std::uint64_t pairs = 0;
    for (const Span keys : segments) {
      pairs |= ~std::uint64_t{0} >> (64 - ceil_div(keys.size(), 2)) << keys.begin / 2;
    }
    return pairs;
  }
  std::uint64_t pairs() const { return pairs_of(segments()); }
  bool empty() const { return segment_count == 0; }
  Span hull() const { return {segment_list[0].begin, segment_list[segment_count - 1].end}; }
};

}  // namespace flexattn::cpu
