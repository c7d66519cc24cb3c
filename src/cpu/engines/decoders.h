#pragma once

// What an engine gives decode. Each query has a line of kScorePitch floats, with a score or a
// weight for each key of the tile, and a row of totals that is padded to two vectors.

#include <cstdint>

#include "cpu/engines/prefill_products.h"
#include "cpu/engines/tile_mask.h"

namespace flexattn::cpu {

inline constexpr std::int64_t kScorePitch = kTileKeys + kMostLanes;

// The keys that stay in L1 while all the queries, and all the passes along a value, go over them.
inline constexpr std::int64_t kKeyBlock = 32;

// The first of `keys` that lie in one such block of the tile.
inline Span first_block(Span keys) {
  return keys.intersect({0, round_down(keys.begin, kKeyBlock) + kKeyBlock});
}

// A few queries against those of `keys` that lie in the mask's segments.
struct DecodePart {
  const TileRows& stored;
  const TileMask& mask;
  Span keys;
  int rows;
  float* lines;
  float* room;  // For a block of stored rows, as padded f32.
  Prefetcher& ahead;
};

struct DecoderTraits {
  std::int64_t most_rows;  // With more, prefill repays staging the tile. At most a panel's.
  // The kernel gives the prefetcher a turn for each kTurnBytes that it reads, as if an element had
  // so many bits. It reads them again for each `pass_rows` queries.
  int element_bits;
  int pass_rows;
  const Registers* registers = nullptr;
  std::int64_t most_rows_beside_bf16 = most_rows;  // Where prefill multiplies pairs, twice as fast.
};

// lines = Q K^T
struct KeyDecoder {
  DecoderTraits traits;
  // Each query has room for its padded row as f32, and a unit that is the kernel's to use.
  void (*pack_queries)(const RowList& queries, float* to, float* units);
  void (*multiply)(const DecodePart& part, const float* queries, const float* units);
};

// totals += weights V
struct ValueDecoder {
  DecoderTraits traits;
  float unit;  // What `weigh` multiplies the rows' scales by. 0 if it is to use none.
  // Turns scores into the weights that `add` takes, for all of the part's keys.
  void (*weigh)(const DecodePart& part, const Weighing& weighing, float unit);
  void (*add)(const DecodePart& part, float* totals);
  // Puts a finished row of totals in the order of its columns.
  void (*restore_order)(float* totals, std::int64_t size);
};

}  // namespace flexattn::cpu
