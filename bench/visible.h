#pragma once

// What a mask lets through, from the scalar evaluation of its mod.

#include <cstdint>
#include <vector>

#include "core/math.h"
#include "expr/evaluate.h"
#include "flexattn/block_mask.h"

namespace flexattn::bench {

// The union of expr::kUses* over the mod's result.
std::uint8_t leaves_used(const MaskMod& mod);

// Asks a mod about one pair at a time. Each thread needs its own.
class PairTester {
 public:
  explicit PairTester(const MaskMod& mod);

  bool visible(const expr::Position& position);

 private:
  const expr::Graph* graph_;
  std::vector<expr::Table> tables_;
  std::vector<expr::Value> values_;
};

struct Shape {
  std::int64_t batch = 1;
  std::int64_t heads = 1;
  std::int64_t kv_heads = 1;
  std::int64_t q_len = 1;
  std::int64_t kv_len = 1;
  std::int64_t dim = 1;
};

struct Visible {
  std::int64_t pairs = 0;  // Over all batch entries and query heads.
  std::int64_t keys = 0;   // That some query sees, over all batch entries and KV heads.
  Span key_range = {};     // From the first such key to the last.

  bool operator==(const Visible&) const = default;
};

// Exact: full blocks count by their area, and partial ones pair by pair. The mask, if there is one,
// covers the queries [q_offset, q_offset + q_len).
Visible count_visible(const BlockMask& mask, const Shape& shape, std::int64_t q_offset,
                      const Execution& execution);

}  // namespace flexattn::bench
