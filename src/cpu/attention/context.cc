#include "cpu/attention/context.h"

#include "core/isa.h"
#include "cpu/engines/provider.h"

namespace flexattn::cpu {

Operands operands_of(const plan::Problem& problem, const Execution& execution) {
  return {.isa = best_isa(execution.max_isa),
          .provider = choose_provider(execution.gemm),
          .queries = problem.dtype,
          .keys = problem.k_dtype,
          .values = problem.v_dtype,
          .qk_dim = problem.qk_dim,
          .v_dim = problem.v_dim,
          .may_round = problem.products != Products::exact,
          .may_use_bytes = problem.products == Products::int8 && problem.dropout == 0};
}

Decoders::Decoders(const Operands& operands, std::int64_t panel_rows)
    : rows(panel_rows),
      keys(choose(&Engine::key_decoder, operands, rows).kernels),
      values(choose(&Engine::value_decoder, operands, rows).kernels) {}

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
