#pragma once

// An attention call after its checks, in the one form that planners and backends read.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "cache/key_offsets.h"
#include "cache/placement.h"
#include "core/access.h"
#include "core/math.h"
#include "expr/graph.h"
#include "expr/snapshot.h"
#include "expr/table.h"
#include "flexattn/attention.h"
#include "flexattn/block_mask.h"
#include "flexattn/mods.h"
#include "flexattn/tensor.h"
#include "mask/block_mask_data.h"
#include "plan/dropout.h"

namespace flexattn::plan {

// A tensor as rows indexed by request (or page), head and token. Steps are in bytes.
struct Rows {
  std::byte* data = nullptr;  // Null for an output that nobody asked for.
  DType dtype = DType::f32;
  std::int64_t request_step = 0;
  std::int64_t head_step = 0;
  std::int64_t token_step = 0;
  std::int64_t dim_stride = 1;  // In elements.

  // `tensor` is [batch, heads, tokens] or, if `packed`, [tokens, heads], and then perhaps a dim.
  static Rows of(const Tensor& tensor, bool packed);

  bool heads_alternate() const { return head_step > 0 && head_step < token_step; }

  std::byte* row(std::int64_t request, std::int64_t head, std::int64_t token) const {
    return data + request * request_step + head * head_step + token * token_step;
  }
};

// One batch entry. Its index is what mods see as `b`.
struct Request {
  std::int64_t q_len = 0;
  std::int64_t kv_len = 0;
  std::int64_t q_position = 0;  // What mods see for its first query, unless it is `placed`.

  // The rest is for ragged batches, though picked rows have a `kv_begin` too.
  std::int64_t q_begin = 0;      // Its first token in the packed queries.
  std::int64_t kv_begin = 0;     // Its first packed key, or where its page 0 would be in the pages.
  std::int64_t first_key = 0;    // Earlier keys are outside every query's window, and may be gone.
  std::int64_t shared_keys = 0;  // Of its SharedPrefix.
  bool placed = false;           // Its new tokens have positions other than the default.
  Span kept = {};                // From its first key on, those that the window does not hide.
  Span gap = {};                 // If not empty, those from there to the window, which may be gone.

  std::int64_t window_key() const { return gap.empty() ? first_key : gap.end; }
  // All that a query may see.
  std::array<Span, 2> held_keys() const {
    return {Span{first_key, std::max(gap.begin, first_key)}, Span{window_key(), kv_len}};
  }

  // The key of its first new token.
  std::int64_t first_new_key() const { return kv_len - q_len; }
  bool operator==(const Request&) const = default;
};

struct NewToken {
  std::int64_t position = 0;
  std::int64_t furthest = 0;  // The largest position of this token and those before it.
  std::int32_t parent = -1;
  // It and its descendants are [order, order + subtree) in a depth-first walk of the tree.
  std::int32_t order = 0;
  std::int32_t subtree = 1;

  bool operator==(const NewToken&) const = default;
};

// Where a key is stored.
struct KeyPlace {
  std::int64_t page = 0;  // In Problem::pages, if there are any.
  std::int64_t slot = 0;  // The token within that page, or within the tensor.
};

// Requests whose first `keys` keys lie in the same pages.
struct SharedPrefix {
  Span members;  // In Problem::prefix_members.
  std::int64_t keys = 0;

  bool operator==(const SharedPrefix&) const = default;
};

// The sizes of the blocks of keys that a call's queries choose. Each run brings the choices.
struct Selection {
  bool given = false;
  std::int64_t heads = 0;
  std::int64_t count = 0;  // Of each query's entries.
  std::int64_t block = 1;
  std::int64_t keys = 0;  // Those that a dense call's entries may name, whatever its kv_lens.

  std::int64_t most_keys(const Request& request) const {
    return std::min(count * block, request.kv_len);
  }
  bool operator==(const Selection&) const = default;
};

// What stays the same between the runs of a plan.
struct Problem {
  DType dtype = DType::f32;
  DType k_dtype = DType::f32;
  DType v_dtype = DType::f32;
  Products products = Products::exact;
  double dropout = 0;
  Device device;
  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;
  std::int64_t qk_dim = 0;
  std::int64_t v_dim = 0;
  // Whether the planned keys have all the heads of a token, or of a small page, together. It sets
  // the order of the work, and changes no result.
  bool heads_adjoin = false;
  std::vector<Request> requests;
  std::int64_t kv_offset = 0;
  std::int64_t head_offset = 0;

  Selection selection;

  bool ragged = false;
  std::int64_t page_size = 0;       // 0 if the keys are not paged.
  std::vector<std::int64_t> pages;  // The page table's entries that may be read, all checked.
  cache::Placement placement;       // Of those pages. It only orders the work.
  // Whether a dense call picks its keys among shared rows. If some request's are not consecutive,
  // each row is a page, and `following` says for each of `pages` how many are, from there on.
  bool picks_rows = false;
  std::vector<std::int32_t> following;
  std::int64_t window = 0;  // 0 if there is none.
  bool trees = false;
  std::vector<NewToken> new_tokens;  // One per packed query, if there are trees or positions.
  std::vector<SharedPrefix> prefixes;
  std::vector<std::int32_t> prefix_members;

  ScoreMod score_mod;
  MaskMod mask_mod;  // The caller's, or the block mask's.
  BlockMask block_mask;
  expr::Snapshot mask_snapshot;  // Unused with a block mask, which has its own.
  // Whether it outlives the call that describes it, and so needs a copy of a bare mask mod's
  // tables.
  bool kept = false;

  std::int64_t group() const { return kv_heads > 0 ? heads / kv_heads : 0; }

  // The queries of one head: those of the requests before `b`, and of all.
  std::int64_t tokens_before(std::int64_t b) const {
    return ragged ? requests[b].q_begin : b * requests[b].q_len;
  }
  std::int64_t tokens() const {
    return requests.empty() ? 0 : tokens_before(std::ssize(requests) - 1) + requests.back().q_len;
  }

  // Whether it differs from `other` only in its mods and pages, which are not compared.
  bool has_shape_of(const Problem& other) const;

  // Forgets what only ragged batches and picked rows have, but keeps the memory.
  void clear_ragged();

  // What mods see as `q` and as `kv`.
  std::int64_t query_position(const Request& request, std::int64_t token) const {
    return request.placed ? new_tokens[request.q_begin + token].position
                          : request.q_position + token;
  }
  std::int64_t key_position(const Request& request, std::int64_t key) const {
    return request.placed && key >= request.first_new_key()
               ? query_position(request, key - request.first_new_key())
               : key + kv_offset;
  }
  // The least span that holds the positions of `tokens`, which are not empty.
  Span query_positions(const Request& request, Span tokens) const;
  // The same for `keys`.
  Span key_positions(const Request& request, Span keys) const;
  // No key before this is in the query's window, though it may be kept.
  std::int64_t window_begin(const Request& request, std::int64_t token) const;

  std::byte* query_row(const Rows& rows, std::int64_t b, std::int64_t head,
                       std::int64_t token) const {
    return rows.row(b, head, requests[b].q_begin + token);
  }
  // The numbers of the pages that lie wholly among `keys`. Its size is never negative.
  Span pages_within(Span keys) const {
    const std::int64_t first = ceil_div(keys.begin, page_size);
    return {first, std::max(keys.end / page_size, first)};
  }
  KeyPlace key_place(std::int64_t b, std::int64_t key) const {
    const Request& request = requests[b];
    if (page_size == 0) {
      return {0, request.kv_begin + key};
    }
    std::int64_t number = key / page_size;
    if (key < request.gap.end) [[unlikely]] {
      // The last kept page stands in for those of the gap.
      const Span lacking = pages_within(request.gap);
      number = number < lacking.end ? std::min(number, lacking.begin - 1) + lacking.size() : number;
    }
    return {request.kv_begin + number, key % page_size};
  }
  std::byte* key_row(const Rows& rows, std::int64_t b, std::int64_t kv_head, KeyPlace place) const {
    return rows.row(page_size > 0 ? pages[place.page] : b, kv_head, place.slot);
  }
  std::byte* key_row(const Rows& rows, std::int64_t b, std::int64_t kv_head,
                     std::int64_t key) const {
    return key_row(rows, b, kv_head, key_place(b, key));
  }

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

// The memory and values of one run.
struct Arguments {
  Rows q;
  Rows k;
  Rows v;
  Rows k_scales;
  Rows v_scales;
  Rows out;
  Rows lse;
  Rows max_scores;
  Rows sinks;
  Rows selected;
  // What a cache stored its keys without. Latent values lack the same.
  cache::KeyOffsets k_offsets;
  cache::KeyOffsets v_offsets;
  double scale = 1;
  Dropout dropout;
  std::span<const expr::Table> score_tables;

  // For GPU work.
  void* stream = nullptr;
  std::int32_t* status = nullptr;  // On the GPU. Null if nobody asks about the mods' faults.
};

// The page whose offsets serve all of a request's keys, of which it must have some.
inline std::int64_t last_page(const Problem& problem, std::int64_t b) {
  return problem.pages[problem.key_place(b, problem.requests[b].kv_len - 1).page];
}

// How many offsets a request's keys have in one KV head.
inline int count_offsets(const Problem& problem, const cache::KeyOffsets& offsets, std::int64_t b,
                         std::int64_t kv_head) {
  const Request& request = problem.requests[b];
  return offsets.defined() && request.q_len > 0 && request.kv_len > request.first_key
             ? offsets.count(last_page(problem, b), kv_head)
             : 0;
}

bool reads_offsets(const Problem& problem, const Arguments& arguments);

}  // namespace flexattn::plan
