#pragma once

// The vector work of the backward pass, as plain functions on a tile of keys.
//
// As in prefill, a tile of scores has a row of `panel_rows` floats for each key. Operands are
// 32-bit words, each holding `depth` values along the summed dimension.

#include <cstddef>
#include <cstdint>
#include <span>

#include "cpu/engines/registers.h"
#include "cpu/engines/tile_mask.h"

namespace flexattn::cpu {

// Rows of words.
struct Matrix {
  float* data = nullptr;
  std::int64_t pitch = 0;
};

// What turns one panel's scores into weights. The pointers have a float for each lane.
struct PanelSoftmax {
  const float* lse;
  const float* delta;  // dO . O - dlse
  float scale;
};

// One panel's share in a sum over queries.
struct PanelTerm {
  const float* weights;  // A tile, with each key's queries as words.
  const float* rows;     // From pack_summed_rows.
  std::int64_t queries;
  std::uint64_t key_pairs;  // Those that the tile has, as from TileMask::pairs.
};

struct BackwardLoops {
  std::int64_t lanes;
  std::int64_t panel_rows;
  int depth;
  const Registers* registers;

  // A panel of queries, transposed.
  void (*pack_panel)(const RowList& rows, float* to);
  // A panel of queries again, for sums over them: a row of `to` holds `depth` of them.
  void (*pack_summed_rows)(const RowList& rows, Matrix to);
  // A tile of keys, for sums over the head size.
  void (*pack_keys)(const RowList& rows, Matrix to);
  // The keys of a tile from `first` on, for sums over them: `to` has a row for each strip of
  // kMostLanes columns. `pairs` are those that any panel sees, as from TileMask::pairs.
  void (*pack_summed_keys)(const RowList& rows, std::int64_t first, std::uint64_t pairs, Matrix to);
  // out[i] = a[i] . b[i]
  void (*dot_rows)(const RowList& a, const RowList& b, float* out);
  bool (*all_finite)(const RowList& rows);

  // tile = keys * panel, over `dim` values.
  void (*multiply_keys)(const TileMask& mask, int queries, Matrix keys, const float* panel,
                        std::int64_t dim, float* tile);
  // The scores become the weights P, and `gradients`, which hold dP, become P * (dP - delta). Both
  // are 0 for hidden pairs, and up to the end of the last group of keys.
  void (*weigh)(const TileMask& mask, int queries, const PanelSoftmax& softmax, float* scores,
                float* gradients);
  // For each query, the largest visible `score * sign(scale)`, and the sum of the weights if that
  // score's is 1. It uses up the scores.
  void (*sum_weights)(const TileMask& mask, int queries, float scale, float* scores, float* largest,
                      float* sums);
  // Turns a tile into words of two queries. If `key_pairs` is set, it first gets words of two keys.
  // Null if `depth` is 1, as the tile then is both.
  void (*make_pairs)(const TileMask& mask, int queries, float* tile, float* key_pairs);
  // sums[d][query] += keys^T * tile
  void (*add_to_queries)(const TileMask& mask, int queries, Matrix keys, const float* tile,
                         std::int64_t dim, float* sums);
  // sums[key][d] += weights * rows, for all `terms`, which are summed from zero first.
  // `sums` has rows up to a multiple of kMostLanes.
  void (*add_to_keys)(std::span<const PanelTerm> terms, std::int64_t row_pitch, std::int64_t dim,
                      Matrix sums);
  // to += from, in those rows. Both have one pitch.
  void (*add_rows)(Matrix from, Span rows, Matrix to);

  // Turns the first vector of lanes of add_to_queries' sums into rows.
  void (*unpack_queries)(const float* sums, std::int64_t dim, Matrix to);
  // Writes scale * sums to a row of a caller's tensor.
  void (*write_row)(const float* sums, float scale, std::int64_t dim, DType dtype,
                    std::int64_t stride, std::byte* to);
};

}  // namespace flexattn::cpu
