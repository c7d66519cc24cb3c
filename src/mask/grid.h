#pragma once

// The grid of blocks, and the limits on it.

#include <algorithm>
#include <cstdint>
#include <limits>

#include "core/check.h"
#include "core/math.h"
#include "mask/block_mask_data.h"
#include "mask/runs.h"

namespace flexattn::mask {

inline constexpr std::int64_t kMaxBlocks = std::numeric_limits<std::int32_t>::max();  // Per axis.
inline constexpr std::int64_t kMaxRows = std::int64_t{1} << 26;  // Over all planes.
inline constexpr std::int64_t kMaxRuns = std::int64_t{1} << 27;

// The positions in `blocks`, which have `block` positions each but end at `length`.
constexpr Span positions_of(Span blocks, std::int64_t block, std::int64_t length) {
  return {std::min(blocks.begin * block, length), std::min(blocks.end * block, length)};
}

constexpr Run run_of(Span blocks, bool full) {
  return {static_cast<std::int32_t>(blocks.begin), static_cast<std::int32_t>(blocks.end), full};
}

inline std::int64_t checked_blocks(std::int64_t length, std::int64_t block) {
  const std::int64_t blocks = ceil_div(length, block);
  if (blocks > kMaxBlocks) {
    fail(ErrorCode::limit_exceeded, length, " positions in blocks of ", block, " make ", blocks,
         " blocks, past the limit of ", kMaxBlocks);
  }
  return blocks;
}

inline void check_row_count(const BlockMaskData& data) {
  const double rows = static_cast<double>(data.batch_planes) *
                      static_cast<double>(data.head_planes) *
                      static_cast<double>(std::max<std::int64_t>(data.q_blocks(), 1));
  if (rows > kMaxRows) {
    fail(ErrorCode::limit_exceeded, "a block mask of ", data.batch_planes, " x ", data.head_planes,
         " planes with ", data.q_blocks(), " rows of blocks each is past the limit of ", kMaxRows,
         " rows");
  }
}

[[noreturn]] inline void refuse_runs() {
  fail(ErrorCode::limit_exceeded, "the block mask has more than ", kMaxRuns,
       " runs of like blocks, which is the limit; use larger blocks");
}

inline void check_run_count(std::int64_t runs) {
  if (runs > kMaxRuns) {
    refuse_runs();
  }
}

}  // namespace flexattn::mask
