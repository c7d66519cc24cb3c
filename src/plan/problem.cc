#include "plan/problem.h"

#include <algorithm>

#include "core/check.h"

namespace flexattn::plan {

std::string to_string(const Problem& problem) {
  std::int64_t queries = 0;
  std::int64_t keys = 0;
  for (const Request& request : problem.requests) {
    queries = std::max(queries, request.q_len);
    keys = std::max(keys, request.kv_len);
  }
  std::string text = concat(problem.dtype, " on ", problem.device, ", batch ",
                            problem.requests.size(), ", ", problem.heads, "/", problem.kv_heads,
                            " heads, up to ", queries, " x ", keys, ", head size ", problem.qk_dim);
  if (problem.v_dim != problem.qk_dim) {
    text += concat(" (v ", problem.v_dim, ")");
  }
  if (const mask::BlockMaskData* blocks = problem.blocks()) {
    text += concat(", block mask of ", blocks->q_block, " x ", blocks->kv_block);
  } else if (problem.mask_mod.defined()) {
    text += ", mask mod";
  }
  return problem.score_mod.defined() ? text + ", score mod" : text;
}

}  // namespace flexattn::plan
