#include "plan/ragged.h"

#include <algorithm>

#include "core/check.h"
#include "core/scalar.h"
#include "plan/page_table.h"
#include "plan/prefixes.h"
#include "plan/selection.h"

namespace flexattn::plan {
namespace {

// Whether a page holds one head's rows after another's, too few of them to stream from memory.
bool has_small_pages(const Tensor& k) {
  constexpr std::int64_t kFewestTokens = 8;
  constexpr std::int64_t kMostTokens = 64;
  return k.size(2) >= kFewestTokens && k.size(2) <= kMostTokens &&
         k.stride(1) == k.size(2) * k.stride(2);
}

void set_shape(const Tensor& q, const KeyValues& kv, bool paged, Problem& problem) {
  const Tensor& k = kv.k;
  const Tensor& v = kv.v;
  check_rank({"q", q}, 3, "[tokens, heads, dim]");
  const std::string_view layout = paged ? "[pages, kv_heads, page_size, dim] with a page table"
                                        : "[keys, kv_heads, dim] without a page table";
  check_rank({"k", k}, paged ? 4 : 3, layout);
  check_rank({"v", v}, paged ? 4 : 3, layout);
  const auto agree = [&](bool ok, std::string_view what) {
    require(ok, what, ": q is ", q.sizes(), ", k is ", k.sizes(), ", v is ", v.sizes());
  };
  agree(std::equal(k.sizes().begin(), k.sizes().end() - 1, v.sizes().begin()),
        "k and v may differ only in head size");
  agree(q.size(-1) == k.size(-1), "q and k differ in head size");
  agree(!paged || k.size(2) > 0, "a page must hold at least one token");

  problem.ragged = true;
  problem.heads_adjoin =
      k.size(1) > 1 && (Rows::of(k, !paged).heads_alternate() || (paged && has_small_pages(k)));
  problem.device = q.device();
  problem.heads = q.size(1);
  problem.kv_heads = k.size(1);
  problem.qk_dim = q.size(-1);
  problem.v_dim = v.size(-1);
  problem.page_size = paged ? k.size(2) : 0;
}

// Calls `take(request, span)` for each request's part of `total` rows.
template <class Take>
void read_starts(Named named, std::int64_t total, Problem& problem, const Take& take) {
  const std::int64_t count = std::ssize(problem.requests);
  const Integers starts(named, count + 1);
  require(starts[0] == 0 && starts[count] == total, named.name, " must run from 0 to ", total,
          ", but runs from ", starts[0], " to ", starts[count]);
  for (std::int64_t b = 0; b < count; ++b) {
    const Span rows{starts[b], starts[b + 1]};
    require(rows.begin <= rows.end && rows.end <= total, named.name, " must ascend to ", total,
            ", but has ", rows.begin, " and then ", rows.end);
    check_limit("a request's length", rows.size(), kMaxLength);
    take(problem.requests[b], rows);
  }
}

void set_lengths(const Tensor& q, const KeyValues& kv, const RaggedBatch& batch, Problem& problem) {
  check_rank({"q_starts", batch.q_starts}, 1, "[requests + 1]");
  require(batch.q_starts.size(0) > 0, "q_starts must be [requests + 1], but is empty");
  const std::int64_t count = batch.q_starts.size(0) - 1;
  check_limit("the number of requests", count, kMaxBatch);
  problem.requests.assign(count, {});
  read_starts({"q_starts", batch.q_starts}, q.size(0), problem, [](Request& request, Span rows) {
    request.q_begin = rows.begin;
    request.q_len = rows.size();
  });
  if (problem.page_size == 0) {
    require(!batch.kv_lens.defined(), "kv_lens goes with a page table; packed keys take kv_starts");
    const Named starts = batch.kv_starts.defined()
                             ? Named{"kv_starts", batch.kv_starts}
                             : Named{"q_starts, for the keys,", batch.q_starts};
    read_starts(starts, kv.k.size(0), problem, [](Request& request, Span rows) {
      request.kv_begin = rows.begin;
      request.kv_len = rows.size();
    });
  } else {
    require(!batch.kv_starts.defined(), "kv_starts goes with packed keys; pages take kv_lens");
    const Integers lengths({"kv_lens", batch.kv_lens}, count);
    for (std::int64_t b = 0; b < count; ++b) {
      require(lengths[b] >= 0, "kv_lens[", b, "] is negative: ", lengths[b]);
      check_limit("an entry of kv_lens", lengths[b], kMaxLength);
      problem.requests[b].kv_len = lengths[b];
    }
  }
  for (Request& request : problem.requests) {
    request.q_position = request.first_new_key();
  }
}

// Parents come before their children, so two passes number the tree depth first.
void set_tree(const Integers& parents, const Request& request, std::span<NewToken> tokens) {
  for (std::int64_t i = 0; i < request.q_len; ++i) {
    const std::int64_t parent = parents[request.q_begin + i];
    require(parent >= -1 && parent < i, "parents[", request.q_begin + i, "] is ", parent,
            ", but must be -1 or an earlier token of its request, below ", i);
    tokens[i].parent = static_cast<std::int32_t>(parent);
    tokens[i].position = parent < 0 ? request.q_position : tokens[parent].position + 1;
  }
  std::int32_t in_roots = 0;
  for (std::int64_t i = request.q_len - 1; i >= 0; --i) {
    std::int32_t& taken = tokens[i].parent < 0 ? in_roots : tokens[tokens[i].parent].subtree;
    tokens[i].order = taken;  // From its parent, for now.
    taken += tokens[i].subtree;
  }
  for (NewToken& token : tokens) {
    token.order += token.parent < 0 ? 0 : tokens[token.parent].order;
  }
}

void set_new_tokens(std::int64_t count, const RaggedBatch& batch, Problem& problem) {
  problem.trees = batch.parents.defined();
  problem.new_tokens.assign(count, {});
  for (Request& request : problem.requests) {
    require(request.q_len <= request.kv_len,
            "with parents or positions a request's queries are its last keys, but one has ",
            request.q_len, " queries and ", request.kv_len, " keys");
    const std::span tokens = std::span(problem.new_tokens).subspan(request.q_begin, request.q_len);
    if (problem.trees) {
      set_tree(Integers({"parents", batch.parents}, count), request, tokens);
    }
    if (batch.positions.defined()) {
      const Integers positions({"positions", batch.positions}, count);
      for (std::int64_t i = 0; i < request.q_len; ++i) {
        tokens[i].position = positions[request.q_begin + i];
        check_limit("a position", tokens[i].position, kMaxPosition);
      }
    }
    for (std::int64_t i = 0; i < request.q_len; ++i) {
      tokens[i].furthest =
          std::max(tokens[i].position, i > 0 ? tokens[i - 1].furthest : -kMaxPosition);
      request.placed = request.placed || tokens[i].position != request.q_position + i;
    }
  }
}

void set_first_positions(const Tensor& given, Problem& problem) {
  const Integers starts({"first_positions", given}, std::ssize(problem.requests));
  for (std::int64_t b = 0; b < std::ssize(problem.requests); ++b) {
    Request& request = problem.requests[b];
    require(starts[b] >= 0 && starts[b] <= request.first_new_key(), "first_positions[", b, "] is ",
            starts[b], ", outside [0, ", request.first_new_key(),
            "], which ends at the request's first query");
    request.first_key = starts[b];
    request.kept = {starts[b], starts[b]};
  }
}

void set_window(std::int64_t window, std::int64_t first_tokens, Problem& problem) {
  require(window > 0, "the window must hold at least one key, but is ", window);
  problem.window = std::min(window, 4 * kMaxPosition);
  for (Request& request : problem.requests) {
    request.first_key = request.kv_len;
    for (std::int64_t token = 0; token < request.q_len; ++token) {
      request.first_key = std::min(request.first_key, problem.window_begin(request, token));
    }
    if (first_tokens > 0 && request.q_len > 0) {
      request.kept.end += first_tokens;
      request.gap =
          request.kept.end < request.first_key ? Span{request.kept.end, request.first_key} : Span{};
      request.first_key = request.kept.begin;
    }
  }
}

void set_pages(const RaggedBatch& batch, std::int64_t page_count, Problem& problem) {
  const PageTable table(batch, std::ssize(problem.requests), page_count, problem.page_size);
  for (std::int64_t b = 0; b < std::ssize(problem.requests); ++b) {
    Request& request = problem.requests[b];
    const std::int64_t end = ceil_div(request.kv_len, problem.page_size);
    const std::int64_t begin = request.q_len > 0 ? request.first_key / problem.page_size : end;
    const Span lacking = problem.pages_within(request.gap);
    for (const Span numbers :
         {Span{begin, lacking.begin}, Span{std::max(begin, lacking.end), end}}) {
      for (std::int64_t number = numbers.begin; number < numbers.end; ++number) {
        problem.pages.push_back(table.page(b, number));
      }
    }
    request.kv_begin = std::ssize(problem.pages) - end;
  }
}

}  // namespace

Sizes describe_ragged(const Tensor& q, const KeyValues& kv, const RaggedBatch& batch,
                      const AttentionOptions& options, Problem& problem) {
  require(!options.q_offset && !options.q_offsets.defined() && !options.kv_offset &&
              !options.kv_lens.defined() && !options.kv_rows.defined(),
          "a ragged batch gives its own lengths and positions: leave q_offset, q_offsets, "
          "kv_offset, kv_lens and kv_rows unset");
  require(!options.k_scales.defined() && !options.v_scales.defined(),
          "a ragged batch has its scales in KeyValues, not in the options");
  const bool has_new_tokens = batch.parents.defined() || batch.positions.defined();
  require(!has_new_tokens || !options.block_mask.defined(),
          "a block mask does not go with parents or positions: give its mask_mod");
  problem.clear_ragged();
  problem.kv_offset = 0;
  problem.head_offset = options.head_offset.value_or(0);
  set_shape(q, kv, batch.page_table.defined(), problem);
  set_types(q, kv.k, kv.v, options, problem);
  check_heads(problem);
  set_lengths(q, kv, batch, problem);
  describe_selection(q, options, 0, problem);
  if (has_new_tokens) {
    set_new_tokens(q.size(0), batch, problem);
  }
  require(batch.first_tokens >= 0 && batch.first_tokens <= kMaxLength,
          "first_tokens must be from 0 to ", kMaxLength, ", but is ", batch.first_tokens);
  require(
      problem.page_size > 0 || (!batch.first_positions.defined() && !batch.skipped_pages.defined()),
      "first_positions and skipped_pages go with a page table");
  if (batch.first_positions.defined()) {
    set_first_positions(batch.first_positions, problem);
  }
  if (batch.window) {
    set_window(*batch.window, batch.first_tokens, problem);
  }
  if (problem.page_size > 0) {
    set_pages(batch, kv.k.size(0), problem);
    if (batch.share_prefixes && !problem.selection.given) {
      find_shared_prefixes(problem);
    }
  }
  set_mods(options.score_mod, options.mask_mod, options.block_mask, false, problem);
  return {q.sizes(), kv.k.sizes(), kv.v.sizes()};
}

}  // namespace flexattn::plan
