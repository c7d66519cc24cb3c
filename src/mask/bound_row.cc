#include "mask/bound_row.h"

#include "mask/grid.h"
#include "mask/verdict.h"

namespace flexattn::mask {

void bound_row(const expr::Graph& graph, std::span<const expr::Table> tables, const expr::Box& box,
               std::int64_t kv_block, std::span<expr::Range> scratch, RunRows& rows,
               bool readable) {
  if (!box.b.empty() && !box.h.empty() && !box.q.empty() && !box.kv.empty()) {
    const auto judge_blocks = [&](Span blocks) {
      const Span keys = positions_of(blocks, kv_block, box.kv.size()).shifted(box.kv.begin);
      return judge(graph, tables, {box.b, box.h, box.q, keys}, scratch, readable);
    };
    bisect({0, checked_blocks(box.kv.size(), kv_block)}, 1, judge_blocks,
           [&](Span blocks, Verdict verdict) {
             if (!verdict.decided() || verdict.may_show) {
               rows.append(run_of(blocks, verdict.decided()));
             }
           });
  }
  rows.end_row();
}

}  // namespace flexattn::mask
