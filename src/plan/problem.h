#pragma once

// An attention call after its checks, in the one form that planners and backends read.

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "core/access.h"
#include "expr/graph.h"
#include "expr/snapshot.h"
#include "expr/table.h"
#include "flexattn/block_mask.h"
#include "flexattn/mods.h"
#include "flexattn/tensor.h"
#include "mask/block_mask_data.h"

namespace flexattn::plan {

// One batch entry. Its index is what mods see as `b`.
struct Request {
  std::int64_t q_len = 0;
  std::int64_t kv_len = 0;
  std::int64_t q_position = 0;  // What mods see for its first query.
};

// What stays the same between the runs of a plan.
struct Problem {
  DType dtype = DType::f32;
  Device device;
  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;
  std::int64_t qk_dim = 0;
  std::int64_t v_dim = 0;
  std::vector<Request> requests;
  std::int64_t kv_offset = 0;
  std::int64_t head_offset = 0;

  ScoreMod score_mod;
  MaskMod mask_mod;  // The caller's, or the block mask's.
  BlockMask block_mask;
  expr::Snapshot mask_snapshot;  // Unused with a block mask, which has its own.

  std::int64_t group() const { return kv_heads > 0 ? heads / kv_heads : 0; }

  // Each is null if the call has none.
  const expr::Graph* score_graph() const { return detail::Access::graph(score_mod).get(); }
  const expr::Graph* mask_graph() const { return detail::Access::graph(mask_mod).get(); }
  const mask::BlockMaskData* blocks() const { return detail::Access::data(block_mask).get(); }

  // Needs a mask graph.
  std::span<const expr::Table> mask_tables() const {
    return (blocks() != nullptr ? *blocks()->snapshot : mask_snapshot).tables();
  }
};

// For Plan::explain.
std::string to_string(const Problem& problem);

// A tensor as rows indexed by request, head and token. Steps are in bytes.
struct Rows {
  std::byte* data = nullptr;  // Null for an output that nobody asked for.
  DType dtype = DType::f32;
  std::int64_t request_step = 0;
  std::int64_t head_step = 0;
  std::int64_t token_step = 0;
  std::int64_t dim_stride = 1;  // In elements.

  std::byte* row(std::int64_t request, std::int64_t head, std::int64_t token) const {
    return data + request * request_step + head * head_step + token * token_step;
  }
};

// The memory and values of one run.
struct Arguments {
  Rows q;
  Rows k;
  Rows v;
  Rows out;
  Rows lse;
  Rows max_scores;
  Rows sinks;
  double scale = 1;
  std::span<const expr::Table> score_tables;
};

}  // namespace flexattn::plan
