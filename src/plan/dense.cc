#include "plan/dense.h"

#include "core/check.h"

namespace flexattn::plan {
namespace {

void set_requests(const Tensor& q, const Tensor& k, const AttentionOptions& options,
                  Problem& problem) {
  const std::int64_t batch = q.size(0);
  check_limit("the batch size", batch, kMaxBatch);
  check_limit("the length", std::max(q.size(2), k.size(2)), kMaxLength);
  check_limit("q_offset", options.q_offset.value_or(0), kMaxPosition);
  problem.requests.assign(
      batch, {.q_len = q.size(2), .kv_len = k.size(2), .q_position = options.q_offset.value_or(0)});
  if (options.q_offsets.defined()) {
    const Integers offsets({"q_offsets", options.q_offsets}, batch);
    for (std::int64_t b = 0; b < batch; ++b) {
      check_limit("an entry of q_offsets", offsets[b], kMaxPosition);
      problem.requests[b].q_position += offsets[b];
    }
  }
  if (options.kv_lens.defined()) {
    const Integers lengths({"kv_lens", options.kv_lens}, batch);
    for (std::int64_t b = 0; b < batch; ++b) {
      require(lengths[b] >= 0 && lengths[b] <= k.size(2), "kv_lens[", b, "] is ", lengths[b],
              ", outside [0, ", k.size(2), "]");
      problem.requests[b].kv_len = lengths[b];
    }
  }
}

}  // namespace

Sizes describe_dense(const Tensor& q, const Tensor& k, const Tensor& v,
                     const AttentionOptions& options, Problem& problem) {
  check_rank({"q", q}, 4, "[batch, heads, q_len, dim]");
  check_rank({"k", k}, 4, "[batch, kv_heads, kv_len, dim]");
  check_rank({"v", v}, 4, "[batch, kv_heads, kv_len, v_dim]");
  const auto agree = [&](bool ok, std::string_view what) {
    require(ok, what, ": q is ", q.sizes(), ", k is ", k.sizes(), ", v is ", v.sizes());
  };
  agree((k.size(0) == q.size(0) || k.size(0) == 1) && (v.size(0) == q.size(0) || v.size(0) == 1),
        "k and v must have q's batch size, or 1");
  agree(k.size(1) == v.size(1), "k and v differ in their number of heads");
  agree(k.size(2) == v.size(2), "k and v differ in length");
  agree(q.size(3) == k.size(3), "q and k differ in head size");

  problem.clear_ragged();
  set_types(q, k, v, options.products, problem);
  problem.device = q.device();
  problem.heads = q.size(1);
  problem.kv_heads = k.size(1);
  problem.qk_dim = q.size(3);
  problem.v_dim = v.size(3);
  problem.heads_alternate = k.size(1) > 1 && Rows::of(k, false).heads_alternate();
  problem.kv_offset = options.kv_offset.value_or(0);
  problem.head_offset = options.head_offset.value_or(0);
  check_heads(problem);
  set_requests(q, k, options, problem);
  const bool placed = options.q_offset || options.q_offsets.defined() || options.kv_offset ||
                      options.head_offset || options.kv_lens.defined();
  set_mods(options.score_mod, options.mask_mod, options.block_mask, !placed, problem);
  return {q.sizes(), k.sizes(), v.sizes()};
}

}  // namespace flexattn::plan
