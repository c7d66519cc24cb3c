#pragma once

// The backward pass over selected keys: each tile meets only the queries that chose some of it.

#include <cstdint>
#include <span>

#include "cpu/attention/backward_schedule.h"
#include "cpu/attention/selected_blocks.h"

namespace flexattn::cpu {

// A query, and the first key that it chose in some tile.
struct TileChoice {
  std::int32_t key;
  std::int32_t token;

  auto operator<=>(const TileChoice&) const = default;
};

// How many tokens of a head are regrouped together. The selection's sizes alone decide.
std::int64_t regrouped_block_rows(const plan::Selection& selection);

// The most choices that they can have.
std::int64_t most_tile_choices(const plan::Problem& problem);

// In the order of their keys, so that the queries of a panel mostly see the same part of a tile.
std::span<const TileChoice> list_tile_choices(const plan::Problem& problem,
                                              const SelectedBlocks& selected,
                                              const QueryBlock& block, TileChoice* room);

}  // namespace flexattn::cpu
