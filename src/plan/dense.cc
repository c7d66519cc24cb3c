#include "plan/dense.h"

#include "core/check.h"
#include "plan/checks.h"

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

Rows rows_of(const Tensor& tensor) {
  Rows rows{.data = static_cast<std::byte*>(const_cast<void*>(tensor.data())),
            .dtype = tensor.dtype()};
  if (tensor.numel() > 0) {
    const auto bytes = static_cast<std::int64_t>(size_of(tensor.dtype()));
    const Dims& strides = tensor.strides();
    rows.request_step = tensor.sizes()[0] > 1 ? strides[0] * bytes : 0;
    rows.head_step = strides[1] * bytes;
    rows.token_step = strides[2] * bytes;
    rows.dim_stride = tensor.rank() > 3 && tensor.sizes()[3] > 1 ? strides[3] : 1;
  }
  return rows;
}

}  // namespace

DenseSizes describe_dense(const Tensor& q, const Tensor& k, const Tensor& v,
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

  problem.dtype = q.dtype();
  problem.device = q.device();
  problem.heads = q.size(1);
  problem.kv_heads = k.size(1);
  problem.qk_dim = q.size(3);
  problem.v_dim = v.size(3);
  problem.kv_offset = options.kv_offset.value_or(0);
  problem.head_offset = options.head_offset.value_or(0);
  check_heads(problem);
  check_tensor({"k", k}, q.dtype(), k.sizes(), q.device());
  check_tensor({"v", v}, q.dtype(), v.sizes(), q.device());
  set_requests(q, k, options, problem);
  const bool placed = options.q_offset || options.q_offsets.defined() || options.kv_offset ||
                      options.head_offset || options.kv_lens.defined();
  set_mods(options.score_mod, options.mask_mod, options.block_mask, !placed, problem);
  return {q.sizes(), k.sizes(), v.sizes()};
}

Arguments bind_dense(const Problem& problem, const DenseSizes& sizes, const Tensor& q,
                     const Tensor& k, const Tensor& v, const Tensor& out, const RunOptions& options,
                     std::span<expr::Table> tables) {
  check_tensor({"q", q}, problem.dtype, sizes.q, problem.device);
  check_tensor({"k", k}, problem.dtype, sizes.k, problem.device);
  check_tensor({"v", v}, problem.dtype, sizes.v, problem.device);
  require(out.dtype() == DType::f32 || out.dtype() == problem.dtype, "out must be f32 or q's ",
          problem.dtype, ", but is ", out.dtype());
  check_tensor({"out", out}, out.dtype(), {sizes.q[0], sizes.q[1], sizes.q[2], problem.v_dim},
               problem.device);
  const std::initializer_list<Named> outputs = {
      {"out", out}, {"lse", options.lse}, {"max_scores", options.max_scores}};
  for (const Named& per_row : std::span(outputs).subspan(1)) {
    if (per_row.tensor.defined()) {
      check_tensor(per_row, DType::f32, {sizes.q[0], sizes.q[1], sizes.q[2]}, problem.device);
    }
  }
  check_outputs(outputs, {{"q", q}, {"k", k}, {"v", v}});

  Arguments arguments;
  arguments.q = rows_of(q);
  arguments.k = rows_of(k);
  arguments.v = rows_of(v);
  arguments.out = rows_of(out);
  arguments.lse = rows_of(options.lse);
  arguments.max_scores = rows_of(options.max_scores);
  bind_values(problem, options, outputs, tables, arguments);
  return arguments;
}

}  // namespace flexattn::plan
