#include "cpu/attention/backward_scratch.h"

#include <algorithm>

namespace flexattn::cpu {
namespace {

// The extra cache line keeps a kernel's rows out of one cache set.
std::int64_t pitch_for(std::int64_t dim) { return round_up(dim, kRowPadding) + kMostLanes; }

}  // namespace

BackwardSizes::BackwardSizes(const plan::Problem& problem, const BackwardLoops& loops,
                             bool regroups)
    : block_panels(kMostBlockRows / loops.panel_rows),
      strip_panels(kStripBlocks * block_panels),
      qk_pitch(pitch_for(problem.qk_dim)),
      v_pitch(pitch_for(problem.v_dim)),
      tile_words((kTileKeys + kMostLanes) * loops.panel_rows),
      regrouped_rows(regroups ? regrouped_block_rows(problem.selection) : 0),
      tile_choices(regroups ? most_tile_choices(problem) : 0) {}

KeySums::KeySums(Arena& arena, const BackwardSizes& sizes, std::int64_t count)
    : keys{arena.take<float>(round_up(count, kMostLanes) * sizes.qk_pitch), sizes.qk_pitch},
      values{arena.take<float>(round_up(count, kMostLanes) * sizes.v_pitch), sizes.v_pitch} {}

KeySums KeySums::from(std::int64_t key) const {
  KeySums rest = *this;
  rest.keys = rows_from(keys, key);
  rest.values = rows_from(values, key);
  return rest;
}

BackwardScratch::BackwardScratch(Arena& arena, const BackwardSizes& sizes,
                                 const BackwardLoops& loops, std::int64_t mod_bytes,
                                 const CompiledBackward* mod, std::int64_t own_keys)
    : panels(arena.take<PanelWork>(sizes.strip_panels)),
      keys{arena.take<float>(kTileKeys * sizes.qk_pitch), sizes.qk_pitch},
      values{arena.take<float>(kTileKeys * sizes.v_pitch), sizes.v_pitch},
      summed_keys{arena.take<float>((kTileKeys + 1) * sizes.qk_pitch),
                  (kTileKeys / loops.depth + 1) * kMostLanes},
      weights(arena.take<float>(sizes.block_panels * sizes.tile_words)),
      gradients(arena.take<float>(sizes.block_panels * sizes.tile_words)),
      spare_tile(arena.take<float>(sizes.tile_words)),
      spare_rows(arena.take<float>(kTileKeys * std::max(sizes.qk_pitch, sizes.v_pitch))),
      query_sums(arena.take<float>(sizes.strip_panels * loops.panel_rows * sizes.qk_pitch)),
      regrouped_sums(arena.take<float>(sizes.regrouped_rows * sizes.qk_pitch)),
      choices(arena.take<TileChoice>(sizes.tile_choices)),
      tile_sums(arena, sizes, kTileKeys),
      own_sums(arena, sizes, own_keys),
      mods(arena.take<std::byte>(mod_bytes)) {
  const auto packed_rows = [&](std::int64_t pitch) -> PackedRows {
    const std::int64_t words = pitch * loops.panel_rows / loops.depth;
    return {arena.take<float>(sizes.strip_panels * words),
            arena.take<float>(sizes.strip_panels * words), pitch, words};
  };
  queries = packed_rows(sizes.qk_pitch);
  d_outs = packed_rows(sizes.v_pitch);
  if (mod != nullptr) {
    mod_backward.emplace(arena, *mod);
  }
}

}  // namespace flexattn::cpu
