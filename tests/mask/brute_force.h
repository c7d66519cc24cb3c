#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <vector>

#include "core/access.h"
#include "expr/evaluate.h"
#include "expr/ranges.h"
#include "flexattn/block_mask.h"

#include "mask/grid.h"
#include "support/indices.h"

namespace flexattn::test {

// A mask mod's value at every position of [batch, heads, q_len, kv_len].
class BruteForce {
 public:
  BruteForce(const MaskMod& mod, const Dims& sizes, std::span<const expr::Table> tables)
      : sizes_(sizes) {
    const expr::Graph& graph = *detail::Access::graph(mod);
    std::vector<expr::Value> values(graph.nodes.size());
    for_each_index(sizes, [&](const Dims& at) {
      expr::evaluate(graph, tables, {at[0], at[1], at[2], at[3]}, 0, values);
      const bool fault = values[graph.fault].i != 0;
      cells_.push_back(fault ? kFault : values[graph.result].i != 0 ? kVisible : kHidden);
      faults_ = faults_ || fault;
    });
  }
  BruteForce(const MaskMod& mod, const Dims& sizes)
      : BruteForce(mod, sizes, expr::live_tables(*detail::Access::graph(mod))) {}

  const Dims& sizes() const { return sizes_; }
  bool faults() const { return faults_; }

  // A box with a fault is partial.
  BlockKind kind(const expr::Box& box) const {
    int seen = 0;
    for_each_index({box.b.size(), box.h.size(), box.q.size()}, [&](const Dims& i) {
      const std::int64_t plane = (box.b.begin + i[0]) * sizes_[1] + box.h.begin + i[1];
      const std::int64_t row = (plane * sizes_[2] + box.q.begin + i[2]) * sizes_[3];
      for (std::int64_t kv = box.kv.begin; kv < box.kv.end; ++kv) {
        seen |= cells_[row + kv];
      }
    });
    return seen == kVisible  ? BlockKind::full
           : seen == kHidden ? BlockKind::empty
                             : BlockKind::partial;
  }

  testing::AssertionResult agrees_with(const BlockMask& mask) const {
    testing::AssertionResult result = testing::AssertionSuccess();
    for_each_index({sizes_[0], sizes_[1], ceil_div(sizes_[2], mask.q_block()),
                    ceil_div(sizes_[3], mask.kv_block())},
                   [&](const Dims& at) {
                     const BlockKind expected =
                         kind({{at[0], at[0] + 1},
                               {at[1], at[1] + 1},
                               mask::positions_of({at[2], at[2] + 1}, mask.q_block(), sizes_[2]),
                               mask::positions_of({at[3], at[3] + 1}, mask.kv_block(), sizes_[3])});
                     const BlockKind actual = mask.block(at[0], at[1], at[2], at[3]);
                     if (result && actual != expected) {
                       result = testing::AssertionFailure()
                                << concat("block ", at, " of ", mask.q_block(), " x ",
                                          mask.kv_block(), " is ", static_cast<int>(actual),
                                          ", not ", static_cast<int>(expected));
                     }
                   });
    return result;
  }

 private:
  static constexpr std::uint8_t kVisible = 1;
  static constexpr std::uint8_t kHidden = 2;
  static constexpr std::uint8_t kFault = 4;

  Dims sizes_;
  std::vector<std::uint8_t> cells_;
  bool faults_ = false;
};

}  // namespace flexattn::test
