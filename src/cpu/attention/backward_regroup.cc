#include "cpu/attention/backward_regroup.h"

#include <algorithm>

#include "cpu/attention/backward_scratch.h"

namespace flexattn::cpu {
namespace {

constexpr std::int64_t kMostRows = 1024;
constexpr std::int64_t kUsualChoices = 1 << 18;

std::int64_t most_tiles_of_a_row(const plan::Selection& selection) {
  return selection.count * (ceil_div(selection.block - 1, kTileKeys) + 1);
}

}  // namespace

std::int64_t regrouped_block_rows(const plan::Selection& selection) {
  return std::clamp(kUsualChoices / (most_tiles_of_a_row(selection) + 1), kMostBlockRows,
                    kMostRows);
}

std::int64_t most_tile_choices(const plan::Problem& problem) {
  std::int64_t most = 0;
  for (const plan::Request& request : problem.requests) {
    most = std::max(most, std::min(request.q_len, regrouped_block_rows(problem.selection)) *
                              std::min(most_tiles_of_a_row(problem.selection),
                                       ceil_div(request.kv_len, kTileKeys)));
  }
  return most;
}

std::span<const TileChoice> list_tile_choices(const plan::Problem& problem,
                                              const SelectedBlocks& selected,
                                              const QueryBlock& block, TileChoice* room) {
  const std::int64_t kv_len = problem.requests[block.request].kv_len;
  TileChoice* end = room;
  for (std::int64_t token = block.tokens.begin; token < block.tokens.end; ++token) {
    std::int64_t key = 0;  // No tile before this one is new.
    for (const std::int32_t index : selected.of(block.request, block.head, token)) {
      const Span keys = Span{0, selected.block()}.shifted(index * selected.block());
      for (std::int64_t first = std::max(key, keys.begin); first < std::min(keys.end, kv_len);
           first = key) {
        *end++ = {static_cast<std::int32_t>(first), static_cast<std::int32_t>(token)};
        key = round_down(first, kTileKeys) + kTileKeys;
      }
    }
  }
  std::sort(room, end);
  return {room, end};
}

}  // namespace flexattn::cpu
