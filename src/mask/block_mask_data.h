#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "core/math.h"
#include "expr/snapshot.h"
#include "flexattn/mods.h"
#include "mask/runs.h"

namespace flexattn::mask {

// What a BlockMask holds.
struct BlockMaskData {
  // How many batch entries and heads it was made for. Unset if it serves any number.
  std::optional<std::int64_t> batch;
  std::optional<std::int64_t> heads;
  // How many of them have rows of their own: 1 if they all share.
  std::int64_t batch_planes = 1;
  std::int64_t head_planes = 1;
  std::int64_t q_len = 0;
  std::int64_t kv_len = 0;
  std::int64_t q_block = 1;
  std::int64_t kv_block = 1;
  std::shared_ptr<const RunRows> rows;  // [batch_planes][head_planes][query blocks]

  MaskMod mod;  // If it is not defined, partial blocks are wholly visible.
  std::shared_ptr<const expr::Snapshot> snapshot;  // Of the mod's tables. Null without a mod.

  // An AdditiveMask rewrites one in place once nothing owns it, so what only remembers its address
  // must compare this too.
  std::uint64_t edition = 0;

  std::int64_t q_blocks() const { return ceil_div(q_len, q_block); }
  std::int64_t kv_blocks() const { return ceil_div(kv_len, kv_block); }
  std::int64_t planes() const { return batch_planes * head_planes; }

  std::span<const Run> row(std::int64_t b, std::int64_t h, std::int64_t block) const {
    const std::int64_t plane = (batch_planes > 1 ? b : 0) * head_planes + (head_planes > 1 ? h : 0);
    return rows->row(plane * q_blocks() + block);
  }
};

}  // namespace flexattn::mask
