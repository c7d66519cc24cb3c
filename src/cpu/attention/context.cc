#include "cpu/attention/context.h"

namespace flexattn::cpu {

void Context::rewrite_scores(const ModTile& tile, const std::uint64_t* visible,
                             std::byte* scratch) const {
  if (score_mod.defined()) {
    score_mod.apply_score(tile, visible, scratch);
    return;
  }
  const auto keys = static_cast<int>(tile.keys.size());
  const int lanes = tile.keys_are_lanes ? keys : tile.panel.rows;
  const auto scale = static_cast<float>(arguments.scale);
  for (int row = 0; row < (tile.keys_are_lanes ? tile.panel.rows : keys); ++row) {
    float* scores = &tile.scores.at<float>(row, 0);
    for (int lane = 0; lane < lanes; ++lane) {
      scores[lane] *= scale;
    }
  }
}

}  // namespace flexattn::cpu
