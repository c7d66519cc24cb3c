#include "cpu/context.h"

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

void list_queries(const plan::Problem& problem, const plan::WorkItem& item, Query* queries) {
  const plan::Request& request = problem.requests[item.request];
  for (std::int64_t head = item.heads.begin; head < item.heads.end; ++head) {
    for (std::int64_t token = item.tokens.begin; token < item.tokens.end; ++token) {
      *queries++ = {static_cast<std::int32_t>(item.request), static_cast<std::int32_t>(head), token,
                    request.q_position + token};
    }
  }
}

void locate_keys(const plan::Rows& rows, const plan::Problem& problem, const plan::WorkItem& item,
                 Span keys, const std::byte** starts) {
  const std::byte* first = rows.row(item.request, item.heads.begin / problem.group(), keys.begin);
  const std::int64_t step = rows.token_step;
  for (std::int64_t key = 0; key < keys.size(); ++key) {
    starts[key] = first + key * step;
  }
}

}  // namespace flexattn::cpu
