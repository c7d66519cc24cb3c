#include "bench/visible.h"

#include <algorithm>
#include <atomic>

#include "core/access.h"
#include "core/threads.h"

namespace flexattn::bench {

std::uint8_t leaves_used(const MaskMod& mod) { return detail::Access::graph(mod)->uses(); }

PairTester::PairTester(const MaskMod& mod)
    : graph_(detail::Access::graph(mod).get()),
      tables_(expr::live_tables(*graph_)),
      values_(graph_->nodes.size()) {}

bool PairTester::visible(const expr::Position& position) {
  expr::evaluate(*graph_, tables_, position, 0, values_);
  return values_[graph_->result].i != 0;
}

namespace {

// Counts the pairs of one row of blocks, and sets the flag of each key that it sees.
std::int64_t count_row(const BlockMask& mask, std::int64_t b, std::int64_t h, Span queries,
                       std::atomic<bool>* seen) {
  PairTester tester(mask.mask_mod());
  std::int64_t pairs = 0;
  for (std::int64_t column = 0; column < mask.kv_blocks(); ++column) {
    const BlockKind kind = mask.block(b, h, queries.begin / mask.q_block(), column);
    if (kind == BlockKind::empty) {
      continue;
    }
    const std::int64_t end = std::min((column + 1) * mask.kv_block(), mask.kv_len());
    for (std::int64_t kv = column * mask.kv_block(); kv < end; ++kv) {
      std::int64_t viewers = queries.size();
      for (std::int64_t q = queries.begin; kind == BlockKind::partial && q < queries.end; ++q) {
        viewers -= tester.visible({b, h, q, kv}) ? 0 : 1;
      }
      pairs += viewers;
      if (viewers > 0 && !seen[kv].load(std::memory_order_relaxed)) {
        seen[kv].store(true, std::memory_order_relaxed);
      }
    }
  }
  return pairs;
}

}  // namespace

Visible count_visible(const BlockMask& mask, const Shape& shape, std::int64_t q_offset,
                      const Execution& execution) {
  if (!mask.defined()) {
    return {shape.batch * shape.heads * shape.q_len * shape.kv_len,
            shape.batch * shape.kv_heads * shape.kv_len,
            {0, shape.kv_len}};
  }
  // Batch entries and heads that the mod cannot tell apart are counted once.
  const std::uint8_t uses = leaves_used(mask.mask_mod());
  const std::int64_t batch = (uses & expr::kUsesB) != 0 ? shape.batch : 1;
  const std::int64_t heads = (uses & expr::kUsesH) != 0 ? shape.heads : 1;
  const std::int64_t kv_heads = (uses & expr::kUsesH) != 0 ? shape.kv_heads : 1;

  const Span queries{q_offset, q_offset + shape.q_len};
  const std::int64_t first_row = queries.begin / mask.q_block();
  const std::int64_t rows = ceil_div(queries.end, mask.q_block()) - first_row;
  std::vector<std::atomic<bool>> seen(batch * kv_heads * shape.kv_len);
  std::atomic<std::int64_t> pairs = 0;
  parallel_for(execution.pool, thread_count(execution), batch * heads * rows,
               [&](std::int64_t item, int) {
                 const std::int64_t b = item / rows / heads;
                 const std::int64_t h = item / rows % heads;
                 const std::int64_t begin = (first_row + item % rows) * mask.q_block();
                 const std::int64_t plane = b * kv_heads + h / (heads / kv_heads);
                 pairs += count_row(mask, b, h, queries.intersect({begin, begin + mask.q_block()}),
                                    &seen[plane * shape.kv_len]);
               });
  std::int64_t keys = 0;
  Span key_range{shape.kv_len, 0};
  for (std::int64_t i = 0; i < std::ssize(seen); ++i) {
    if (seen[i]) {
      ++keys;
      key_range = hull(key_range, Span{0, 1}.shifted(i % shape.kv_len));
    }
  }
  return {pairs * (shape.batch / batch) * (shape.heads / heads),
          keys * (shape.batch / batch) * (shape.kv_heads / kv_heads), key_range};
}

}  // namespace flexattn::bench
