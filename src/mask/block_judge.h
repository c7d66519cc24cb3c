#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "flexattn/block_mask.h"
#include "mask/block_mask_data.h"
#include "mask/scanner.h"
#include "mask/verdict.h"

namespace flexattn::mask {

// A rectangle of the grid, in one plane. It is not empty.
struct Blocks {
  std::int64_t plane = 0;
  Span rows;
  Span columns;
};

// Says what a mask's mod does in a rectangle of blocks. Each thread needs its own.
//
// Building has three stages, and most masks need only the first two. Range analysis bounds the mod
// over a box, and boxes that it cannot decide are halved. In each undecided block the corners are
// evaluated: one visible and one hidden make it partial. What remains is halved further, and then
// scanned until both kinds of pair are found.
class BlockJudge {
 public:
  explicit BlockJudge(const BlockMaskData& mask);

  // By range analysis alone.
  Verdict bound(const Blocks& blocks);
  // Exactly, given their `verdict`. Throws if they hold a fault.
  BlockKind classify(const Blocks& blocks, Verdict verdict);

 private:
  expr::Box box_of(const Blocks& blocks) const;
  void probe_corners(const expr::Box& box, Seen& seen);
  void search(const expr::Box& box, Verdict verdict, Seen& seen);

  const BlockMaskData& mask_;
  const expr::Graph& graph_;
  std::span<const expr::Table> tables_;
  std::vector<expr::Range> ranges_;
  std::vector<expr::Value> values_;
  std::unique_ptr<Scanner> scanner_;  // Most masks never need it.
};

}  // namespace flexattn::mask
