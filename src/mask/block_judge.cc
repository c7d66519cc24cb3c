#include "mask/block_judge.h"

#include <utility>

#include "core/access.h"
#include "mask/grid.h"

namespace flexattn::mask {
namespace {

// Boxes are halved down to this many queries, and Scanner::kLanes keys. Analysing a smaller one
// would cost much of what scanning it does.
constexpr std::int64_t kScanQueries = 16;

}  // namespace

BlockJudge::BlockJudge(const BlockMaskData& mask)
    : mask_(mask),
      graph_(*detail::Access::graph(mask.mod)),
      tables_(mask.snapshot->tables()),
      ranges_(graph_.nodes.size()),
      values_(graph_.nodes.size()) {}

expr::Box BlockJudge::box_of(const Blocks& blocks) const {
  const std::int64_t b = blocks.plane / mask_.head_planes;
  const std::int64_t h = blocks.plane % mask_.head_planes;
  return {{b, b + 1},
          {h, h + 1},
          positions_of(blocks.rows, mask_.q_block, mask_.q_len),
          positions_of(blocks.columns, mask_.kv_block, mask_.kv_len)};
}

Verdict BlockJudge::bound(const Blocks& blocks) {
  return judge(graph_, tables_, box_of(blocks), ranges_);
}

BlockKind BlockJudge::classify(const Blocks& blocks, Verdict verdict) {
  const expr::Box box = box_of(blocks);
  Seen seen;
  if (verdict.may_show && verdict.may_hide) {
    probe_corners(box, seen);
  }
  search(box, verdict, seen);
  if (seen.both()) {
    return BlockKind::partial;
  }
  return seen.visible ? BlockKind::full : BlockKind::empty;
}

// An edge of the mask that crosses a block nearly always separates two of its corners.
void BlockJudge::probe_corners(const expr::Box& box, Seen& seen) {
  const std::int64_t last_q = box.q.end - 1;
  const std::int64_t last_kv = box.kv.end - 1;
  for (const auto& [q, kv] : {std::pair(box.q.begin, last_kv), std::pair(last_q, box.kv.begin),
                              std::pair(box.q.begin, box.kv.begin), std::pair(last_q, last_kv)}) {
    expr::evaluate(graph_, tables_, {box.b.begin, box.h.begin, q, kv}, 0, values_);
    (values_[graph_.result].i != 0 ? seen.visible : seen.hidden) = true;
    if (seen.both()) {
      return;
    }
  }
}

// Adds what the box holds to `seen`, and throws if it holds a fault.
void BlockJudge::search(const expr::Box& box, Verdict verdict, Seen& seen) {
  if (verdict.may_show != verdict.may_hide) {
    (verdict.may_show ? seen.visible : seen.hidden) = true;
  }
  const auto settled = [&] { return verdict.decided() || (seen.both() && !verdict.may_fault); };
  if (settled()) {
    return;
  }
  if (box.q.size() <= kScanQueries && box.kv.size() <= Scanner::kLanes) {
    if (scanner_ == nullptr) {
      scanner_ = std::make_unique<Scanner>(graph_, tables_);
    }
    scanner_->scan(box, verdict.may_fault, seen);
    return;
  }
  const bool by_query = box.q.size() * Scanner::kLanes > box.kv.size() * kScanQueries;
  const Span whole = by_query ? box.q : box.kv;
  const std::int64_t middle = whole.begin + whole.size() / 2;
  for (const Span half : {Span{whole.begin, middle}, Span{middle, whole.end}}) {
    expr::Box part = box;
    (by_query ? part.q : part.kv) = half;
    if (!settled()) {
      search(part, judge(graph_, tables_, part, ranges_), seen);
    }
  }
}

}  // namespace flexattn::mask
