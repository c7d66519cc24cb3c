#pragma once

// The sizes and small types that the CPU backend's parts share.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "core/math.h"
#include "cpu/engines/key_map.h"
#include "templates/simd/row_list.h"

namespace flexattn::cpu {

// Keys are taken in tiles of this many, on a grid from the request's first key. The grid decides
// the order of the sums, so it depends on nothing else.
inline constexpr std::int64_t kTileKeys = 128;

// The whole tiles among `keys`, of a request whose last tile ends at `kv_len`.
constexpr Span tiles_within(Span keys, std::int64_t kv_len) {
  return {round_up(keys.begin, kTileKeys),
          keys.end == kv_len ? keys.end : round_down(keys.end, kTileKeys)};
}

// Within a tile, hidden keys are skipped in aligned groups of this many: a kernel's most rows.
inline constexpr std::int64_t kKeyGroup = 8;

// A float32 sum's error grows with its length, so f32 and f16 sum a score in chains of this many.
inline constexpr std::int64_t kPreciseChain = 64;

// A panel is the queries that one kernel call takes: one bit each in a 64-bit word.
inline constexpr int kMostPanelRows = 64;
inline constexpr int kHalfPanel = kMostPanelRows / 2;

// Buffers are padded to a multiple of the widest vector.
inline constexpr std::int64_t kMostLanes = 16;

// Rows of Q, K and V are padded to a multiple of this: two of those vectors.
inline constexpr std::int64_t kRowPadding = 2 * kMostLanes;

// The keys or the values of a tile, indexed from the tile's start.
struct TileRows {
  // This many entries after the last seen key repeat it.
  static constexpr std::int64_t kPadding = 2 * kMostLanes;

  std::array<const std::byte*, kTileKeys + kPadding> starts;
  std::array<float, kTileKeys + kPadding> scales;  // Set if the dtype has one for each row.
  std::int64_t size;
  std::int64_t stride;
  DType dtype;

  RowList list(Span keys) const {
    return {&starts[keys.begin], keys.size(), size, stride, dtype, &scales[keys.begin]};
  }
};

// One row of a work item.
struct Query {
  std::int32_t request;
  std::int32_t merge;  // Its Merge, or -1 if its keys are not split.
  std::int32_t head;
  std::int32_t token;
  std::int64_t position;  // What mods see as `q`.
};

struct Panel {
  const Query* queries;
  int rows;
  bool consecutive;  // One request, one head, and positions that count up by one.
  KeyMap keys = {};
};

inline std::uint64_t all_rows(const Panel& panel) {
  return ~std::uint64_t{0} >> (kMostPanelRows - panel.rows);
}

}  // namespace flexattn::cpu
