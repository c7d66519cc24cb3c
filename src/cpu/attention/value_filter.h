#pragma once

// Keeps a value that is not finite away from the rows that do not see its key.
//
// The kernels multiply a hidden value by a weight of zero, which spoils every row that takes part
// in that product. So a kernel that ends with sums that are not finite writes nothing, and the item
// runs again with one of these. The kernel then multiplies finite copies of the values, which gives
// other rows the bits that they would have had, and this puts back what each row did see.

#include <bitset>
#include <cstdint>

#include "core/convert.h"
#include "cpu/attention/key_stream.h"
#include "cpu/attention/panels.h"

namespace flexattn::cpu {

class ValueFilter {
 public:
  ValueFilter(const Context& context, const plan::WorkItem& item, const Scratch& scratch);

  // Once for each tile, after `keys` have been located and their scales read. Points `values` at
  // contiguous, finite copies.
  void clean(Span keys, TileRows& values);

  // Notes which of those keys each query sees: those whose score is not -inf. `scores` is the
  // first query's for the tile's first key.
  void note_scores(const Panel& panel, Span keys, const float* scores, std::int64_t key_step,
                   std::int64_t query_step) const;

  // Adds to a query's sums of values the NaNs and infinities that it saw.
  void restore(const Query& query, float* sums, std::int64_t stride) const;

 private:
  std::uint8_t* marks_of(const Query& query) const {
    return scratch_.row_marks + (&query - scratch_.queries) * v_dim_;
  }

  const Converters& convert_;
  const Scratch& scratch_;
  std::int64_t v_dim_;
  bool may_round_;                 // Values that become infinite in bf16 then count as infinite.
  std::bitset<kTileKeys> marked_;  // The tile's keys whose values are not all finite.
};

}  // namespace flexattn::cpu
