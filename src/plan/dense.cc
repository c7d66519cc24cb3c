#include "plan/dense.h"

#include <utility>

#include "core/check.h"
#include "plan/selection.h"

namespace flexattn::plan {
namespace {

void set_requests(const Tensor& q, const Tensor& k, const AttentionOptions& options,
                  Problem& problem) {
  const std::int64_t batch = q.size(0);
  check_limit("the batch size", batch, kMaxBatch);
  const std::int64_t keys = (options.kv_rows.defined() ? options.kv_rows.size(1) : k.size(2));
  check_limit("the length", std::max(q.size(2), keys), kMaxLength);
  check_limit("q_offset", options.q_offset.value_or(0), kMaxPosition);
  problem.requests.assign(
      batch, {.q_len = q.size(2), .kv_len = keys, .q_position = options.q_offset.value_or(0)});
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
      require(lengths[b] >= 0 && lengths[b] <= keys, "kv_lens[", b, "] is ", lengths[b],
              ", outside [0, ", keys, "]");
      problem.requests[b].kv_len = lengths[b];
    }
  }
}

void set_rows(const Tensor& table, std::int64_t row_count, Problem& problem) {
  problem.picks_rows = true;
  bool consecutive = true;
  for (std::int64_t b = 0; b < table.size(0); ++b) {
    Request& request = problem.requests[b];
    const Tensor line = table.select(0, b);
    const Integers entries({"kv_rows", line}, table.size(1));
    request.kv_begin = std::ssize(problem.pages);
    problem.pages.resize(request.kv_begin + request.kv_len);
    problem.following.resize(problem.pages.size());
    std::int32_t following = 0;
    for (std::int64_t key = request.kv_len - 1, next = 0; key >= 0; --key) {
      const std::int64_t row = entries[key];
      require(row >= 0 && row < row_count, "kv_rows[", b, ", ", key, "] is ", row, ", outside [0, ",
              row_count, ")");
      following = std::exchange(next, row) == row + 1 ? following + 1 : 1;
      problem.pages[request.kv_begin + key] = row;
      problem.following[request.kv_begin + key] = following;
    }
    consecutive = consecutive && following == request.kv_len;
  }
  problem.page_size = consecutive ? 0 : 1;
  if (consecutive) {
    for (Request& request : problem.requests) {
      request.kv_begin = request.kv_len > 0 ? problem.pages[request.kv_begin] : 0;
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
  if (options.kv_rows.defined()) {
    check_rank({"kv_rows", options.kv_rows}, 2, "[batch, keys]");
    require(options.kv_rows.size(0) == q.size(0), "kv_rows has sizes ", options.kv_rows.sizes(),
            ", but q is ", q.sizes());
    agree(k.size(0) == 1 && v.size(0) == 1, "with kv_rows, k and v must have a batch size of 1");
  }

  problem.clear_ragged();
  set_types(q, k, v, options, problem);
  problem.device = q.device();
  problem.heads = q.size(1);
  problem.kv_heads = k.size(1);
  problem.qk_dim = q.size(3);
  problem.v_dim = v.size(3);
  problem.heads_adjoin = k.size(1) > 1 && Rows::of(k, false).heads_alternate();
  problem.kv_offset = options.kv_offset.value_or(0);
  problem.head_offset = options.head_offset.value_or(0);
  check_heads(problem);
  set_requests(q, k, options, problem);
  if (options.kv_rows.defined()) {
    set_rows(options.kv_rows, k.size(2), problem);
  }
  describe_selection(q, options, options.kv_rows.defined() ? options.kv_rows.size(1) : k.size(2),
                     problem);
  const bool placed = options.q_offset || options.q_offsets.defined() || options.kv_offset ||
                      options.head_offset || options.kv_lens.defined();
  set_mods(options.score_mod, options.mask_mod, options.block_mask, !placed, problem);
  return {q.sizes(), k.sizes(), v.sizes()};
}

}  // namespace flexattn::plan
