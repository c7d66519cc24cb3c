#pragma once

#include <cstdint>
#include <span>

#include "expr/graph.h"
#include "expr/ranges.h"
#include "expr/table.h"

namespace flexattn::mask {

// What range analysis says of a mask mod over a box of positions.
struct Verdict {
  bool may_show = true;
  bool may_hide = true;
  bool may_fault = true;

  // All visible or all hidden, and without a fault.
  bool decided() const { return may_show != may_hide && !may_fault; }
};

// `scratch` has room for the graph's nodes. Tables that are not `readable` may hold anything.
inline Verdict judge(const expr::Graph& graph, std::span<const expr::Table> tables,
                     const expr::Box& box, std::span<expr::Range> scratch, bool readable = true) {
  // Enough for a 256 x 256 block of a table that has no summary.
  constexpr std::int64_t kScanLimit = 1 << 16;
  expr::analyze(graph, tables, box, readable ? kScanLimit : 0, scratch);
  const expr::Range& result = scratch[graph.result];
  return {!result.never(), !result.always(), !scratch[graph.fault].never()};
}

// Calls `emit(blocks, verdict)` for consecutive pieces of `blocks`, halving each until
// `judge_blocks(piece)` decides it or it has at most `grain` blocks.
template <class Judge, class Emit>
void bisect(Span blocks, std::int64_t grain, const Judge& judge_blocks, const Emit& emit) {
  const Verdict verdict = judge_blocks(blocks);
  if (verdict.decided() || blocks.size() <= grain) {
    emit(blocks, verdict);
    return;
  }
  const std::int64_t middle = blocks.begin + blocks.size() / 2;
  bisect({blocks.begin, middle}, grain, judge_blocks, emit);
  bisect({middle, blocks.end}, grain, judge_blocks, emit);
}

}  // namespace flexattn::mask
