#pragma once

// The scalar side of a kernel: an item's rows as panels, and its keys as tiles.

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "core/memory.h"
#include "cpu/attention/context.h"
#include "cpu/attention/exp_sum.h"
#include "cpu/attention/tile_walker.h"

namespace flexattn::cpu {

using Items = std::span<const plan::WorkItem>;

// The running softmax of one panel.
struct PanelState {
  alignas(kCacheLine) std::array<float, kMostPanelRows> largest;
  // The score whose weight is 1. It is `largest`, or with slack a little less.
  alignas(kCacheLine) std::array<float, kMostPanelRows> shift;
  alignas(kCacheLine) std::array<float, kMostPanelRows> sum;
  // For f32, what rounding has taken from `sum`. That of `weighted` lies after it.
  alignas(kCacheLine) std::array<float, kMostPanelRows> sum_lost;
  // Each query times the offsets that its keys were stored without, if there are any.
  std::array<std::array<float, kMostPanelRows>, cache::kMostOffsets> offset_scores;
  std::array<float, kMostPanelRows> units;  // What a decoder noted as it packed each query.
  float* queries;                           // Packed as the kernel likes.
  float* weighted;                          // The sums of weight * value, likewise.
  float* byte_queries;  // For ByteProducts. `queries` then wait until a tile needs them.
  bool on_bytes;
  bool packed;  // Whether `queries` are.
  Panel panel;
  // The panel whose visibility and mask serve this one too, as those of other heads often do.
  const PanelState* mask_owner;
  PanelVisibility visibility;
  TileMask mask;
  // If the lse is wanted: `sum` again, of weights that are as exact as float32 allows. The output
  // does not use it, and so has the same bits either way.
  std::array<ExpSum, kMostPanelRows> lse_sums;

  // Adds each row's sum over a tile, whose weights have the row's present shift.
  void add_to_lse(Span rows, const float* sums, float scale);
};

// The most that any item of a plan needs.
struct ScratchSizes {
  std::int64_t panel_rows = 0;
  // A vector's rows, if they have the same bits in any panel. Otherwise 0.
  std::int64_t movable_rows = 0;
  int depth = 1;             // Values in a 32-bit word.
  bool compensated = false;  // Whether sums keep their rounding errors.
  std::int64_t rows = 0;
  std::int64_t decode_rows = 0;  // The most that an item on the decode kernel may have.
  std::int64_t panels = 0;
  std::int64_t joined_items = 0;
  std::int64_t joined_rows = 0;
  std::int64_t regrouped_rows = 0;    // Of an item that goes by block,
  std::int64_t regrouped_blocks = 0;  // and the blocks of its request.
  std::int64_t mod_bytes = 0;
  std::int64_t room_bytes = 0;
  std::int64_t byte_room_bytes = 0;
  std::int64_t byte_query_words = 0;  // Of one panel.
};

// One thread's memory. Sizes are in 32-bit words.
struct Scratch : TileBuffers {
  std::int64_t panel_rows;
  std::int64_t movable_rows;
  std::int64_t query_words;  // Of one panel's packed queries.
  std::int64_t lost_offset;  // From a panel's sums to what rounding took from them; 0 but for f32.
  std::int64_t weighted_words;  // Of one panel's sums.
  std::int64_t byte_query_words;
  Query* queries;
  PanelState* panels;
  float* packed_queries;
  float* byte_queries;
  float* weighted;
  float* rows;  // A vector's worth of finished rows.
  std::byte* mods;
  // For ValueFilter and ItemOffsets: a tile of values. For the first, also a byte for each element
  // of that and of the item's sums.
  std::byte* finite_values;
  std::uint8_t* key_marks;
  std::uint8_t* row_marks;
  // For a walk by block: a partial slot for each row, and the rows in the order of their blocks.
  float* row_slots;
  std::int32_t* choosers;
  std::int32_t* block_ends;
  FetchQueue* fetch_queue;  // Room for one, which would fill a small stack.

  Scratch(Arena& arena, const plan::Problem& problem, const ScratchSizes& sizes);
};

// Many queries fill panels head by head, so that positions count up along the lanes. Few queries
// of several heads share panels.
std::int64_t count_panels(const plan::Problem& problem, const plan::WorkItem& item,
                          std::int64_t panel_rows);
// Whether those of start_panels are Panel::consecutive.
bool has_consecutive_panels(const plan::Problem& problem, const plan::WorkItem& item);
std::span<PanelState> start_panels(const Context& context, const plan::WorkItem& item,
                                   const Scratch& scratch);

// A panel for each item, with no padding between their buffers.
std::span<PanelState> start_joined(const Context& context, Items items, const Scratch& scratch);

// The same panels again, for later keys.
std::span<PanelState> restart_joined(const Context& context, Items items, const Scratch& scratch);

using QueryStarts = std::array<const std::byte*, kMostPanelRows>;
RowList query_rows(const Context& context, const Panel& panel, QueryStarts& starts);

// Queues the item's outputs, and the queries of the first of `next`.
void queue_rows(const Context& context, const plan::WorkItem& item, Items next, FetchQueue& queue);

TileWalker<PanelState> walk_tiles(const Context& context, const plan::WorkItem& item,
                                  std::span<PanelState> panels, const Scratch& scratch);

}  // namespace flexattn::cpu
