#pragma once

// What an engine gives prefill. Scores are transposed: a tile has a row of `panel_rows` floats for
// each key, with the queries as lanes. So are the totals, with a row for each column of V.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "cpu/engines/engine.h"
#include "cpu/engines/prefetcher.h"
#include "cpu/engines/registers.h"
#include "cpu/engines/tiles.h"
#include "templates/simd/exponential.h"

namespace flexattn::cpu {

// What an engine makes once for a plan, if it needs more than its tables.
class Prepared {
 public:
  virtual ~Prepared() = default;
  // Throws if a run on so many threads could not finish.
  virtual void check_run(int threads) const = 0;
  virtual std::int64_t room_bytes() const = 0;
  virtual std::string describe() const = 0;
};

// One thread's buffers. Distances are in 32-bit words.
struct TileBuffers {
  float* keys;
  std::int64_t key_pitch;
  float* values;
  std::int64_t strip_step;  // From one strip of kMostLanes columns to the next.
  float* scores;            // A panel, or joined ones, against a tile, and a vector more of keys.
  std::byte* room;          // The score product's own.
  std::byte* byte_room;     // That of the ByteProducts.
};

// What the panels that meet a tile share.
struct StagedTile : TileBuffers {
  StagedTile(const TileBuffers& buffers, const Operands& given, const Prepared* made)
      : TileBuffers(buffers), operands(given), prepared(made) {}

  const Operands& operands;
  const Prepared* prepared;
  // Several panels do better on a copy of rows that are far apart, since those compete for a few of
  // the cache's sets.
  bool wants_copy;
  Span seen;            // The keys that some panel sees,
  std::uint64_t pairs;  // and the same with a bit for each pair.
  TileRows key_rows;
  TileRows value_rows;
};

// The coarse weighing of one half of a panel, which a product of the other half does between its
// multiplications, on units that those leave idle. The pointers are as in PanelPart and Weighing.
struct SideJob {
  float* scores;
  Span keys;  // Whole pairs that are still to be weighed. A product takes the first ones.
  const float* shifts;
  float scale;
  float* sums;
};

// A panel, or half of one, against a staged tile.
struct PanelPart {
  const StagedTile& tile;
  Prefetcher& ahead;  // A turn is the multiply-add of two vectors.
  std::span<const Span> segments;
  int vectors;
  const float* queries;  // As the next two, from the part's first lane on.
  float* scores;
  float* totals;
  SideJob* side_job = nullptr;  // Only for half a panel. A product may leave any of it undone.

  Span hull() const { return {segments.front().begin, segments.back().end}; }
};

// What happens to scores while they are still in registers.
struct Epilogue {
  const float* bias = nullptr;  // Of the first key, if they become `score * scale + bias`.
  std::int64_t bias_step = 0;
  float scale = 1;
  float* largest = nullptr;  // If set, each lane's running maximum.
};

// weight = exp((score - shift) * scale). The pointers have a float for each query.
struct Weighing {
  const float* shifts;
  float scale;
  Exponential kind;
  float* sums;
  float* fine_sums;       // The same, unless the kind is `both`.
  std::int64_t done = 0;  // A SideJob has weighed the keys before this one, and left their `sums`.
};

struct OutputRows {
  std::byte* const* starts;
  int count;  // At most a vector's lanes.
  std::int64_t size;
  std::int64_t stride;
  DType dtype;
};

// scores = K Q^T
struct ScoreProduct {
  std::int64_t panel_rows;
  std::int64_t vector_rows;
  int depth;                // The values of the summed dimension in one word of a packed operand.
  double key_overhead = 4;  // As in plan::Tiling.
  bool cuts_panels = true;  // Whether a row's bits are the same whichever keys its panel skips.
  const Registers* registers = nullptr;
  // `prepared` may be an earlier plan's, whose memory it reuses.
  void (*prepare)(const Operands& operands, std::unique_ptr<Prepared>& prepared) = nullptr;
  // The room that it needs, beside what `prepare` asks for.
  std::int64_t (*room_bytes)(const Operands& operands) = nullptr;

  void (*pack_queries)(const RowList& queries, float* to);
  void (*stage)(StagedTile& tile);
  // If set, it runs first, for a product that is made for all the segments at once.
  void (*start)(const PanelPart& part) = nullptr;
  // Leaves the scores of `keys`, which lie within a segment. It may overrun to a whole group.
  void (*finish)(const PanelPart& part, Span keys, const Epilogue& epilogue);
};

// totals = totals * rescale + V^T weights
struct ValueProduct {
  std::int64_t panel_rows;
  int depth;
  // How far scaled scores may rise before the softmax's shift moves, if rescaling is dear.
  float shift_slack = 0;
  bool takes_side_jobs = false;  // Whether it and its engine's score product do, on bf16 rows.
  const Registers* registers = nullptr;

  void (*stage)(StagedTile& tile);
  // Turns the scores into the weights that `add` takes.
  void (*weigh)(const PanelPart& part, const Weighing& weighing);
  // If `lost_offset` is not 0, what rounding takes from a total is kept that far after it.
  void (*add)(const PanelPart& part, const float* rescale, std::int64_t lost_offset);
  // A vector of lanes of the totals, times their factors, as rows. Those whose sum is 0 are zeros.
  void (*write_rows)(const float* totals, const float* sums, const float* factors,
                     const OutputRows& out);
};

// What one step of the softmax calls, as in the two above.
struct StepKernels {
  void (*start)(const PanelPart& part);
  void (*finish)(const PanelPart& part, Span keys, const Epilogue& epilogue);
  void (*weigh)(const PanelPart& part, const Weighing& weighing);
  void (*add)(const PanelPart& part, const float* rescale, std::int64_t lost_offset);
};

// Both products in 8-bit integers, for a panel that sees all of a tile. The keys' codes depend on
// one another, so a tile with a hidden key is left to the usual products.
struct ByteProducts {
  // Fewer rows of one KV head, or fewer keys for each, do not repay making the codes.
  std::int64_t least_rows;
  std::int64_t least_keys;
  std::int64_t (*query_words)(const Operands& operands);  // Of one panel.
  std::int64_t (*room_bytes)(const Operands& operands);
  // It overwrites a staged tile.
  void (*pack_queries)(const RowList& queries, const StagedTile& tile, float* to);
  // The keys and the values. False if some are huge or not finite.
  bool (*stage)(const StagedTile& tile);
  StepKernels step;
};

}  // namespace flexattn::cpu
