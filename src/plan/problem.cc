#include "plan/problem.h"

#include <algorithm>
#include <array>
#include <tuple>

#include "core/blocks.h"
#include "core/check.h"

std::string_view flexattn::to_string(Products products) {
  constexpr std::array<std::string_view, 3> kNames = {"exact", "bf16", "int8"};
  const auto number = static_cast<std::size_t>(products);
  require(number < kNames.size(), "unknown products number ", static_cast<int>(products));
  return kNames[number];
}

namespace flexattn::plan {

Rows Rows::of(const Tensor& tensor, bool packed) {
  Rows rows{.data = static_cast<std::byte*>(const_cast<void*>(tensor.data())),
            .dtype = tensor.dtype()};
  if (tensor.numel() == 0) {
    return rows;
  }
  const Dims& strides = tensor.strides();
  const int dim = packed ? 2 : 3;
  rows.request_step = !packed && tensor.sizes()[0] > 1 ? bytes_of(rows.dtype, strides[0]) : 0;
  rows.head_step = bytes_of(rows.dtype, strides[1]);
  rows.token_step = bytes_of(rows.dtype, strides[packed ? 0 : 2]);
  rows.dim_stride = tensor.rank() > dim && tensor.sizes()[dim] > 1 ? strides[dim] : 1;
  return rows;
}

bool Problem::has_shape_of(const Problem& other) const {
  const auto shape = [](const Problem& p) {
    return std::tie(p.dtype, p.k_dtype, p.v_dtype, p.products, p.dropout, p.device, p.heads,
                    p.kv_heads, p.qk_dim, p.v_dim, p.heads_adjoin, p.kv_offset, p.head_offset,
                    p.ragged, p.page_size, p.placement, p.picks_rows, p.window, p.trees, p.requests,
                    p.new_tokens, p.prefixes, p.prefix_members, p.selection);
  };
  return shape(*this) == shape(other);
}

void Problem::clear_ragged() {
  placement = {};
  ragged = false;
  page_size = 0;
  window = 0;
  trees = false;
  picks_rows = false;
  pages.clear();
  following.clear();
  new_tokens.clear();
  prefixes.clear();
  prefix_members.clear();
}

Span Problem::query_positions(const Request& request, Span tokens) const {
  if (!request.placed) {
    return tokens.shifted(request.q_position);
  }
  const auto [low, high] = std::ranges::minmax(
      std::span(new_tokens).subspan(request.q_begin + tokens.begin, tokens.size()), {},
      &NewToken::position);
  return {low.position, high.position + 1};
}

Span Problem::key_positions(const Request& request, Span keys) const {
  const std::int64_t first_new = request.first_new_key();
  if (!request.placed || keys.end <= first_new) {
    return keys.shifted(kv_offset);
  }
  const Span placed =
      query_positions(request, Span{std::max(keys.begin, first_new), keys.end}.shifted(-first_new));
  return keys.begin < first_new ? hull(placed, {keys.begin, first_new}) : placed;
}

std::int64_t Problem::window_begin(const Request& request, std::int64_t token) const {
  if (window == 0) {
    return request.kept.begin;
  }
  const std::int64_t begin = query_position(request, token) - window + 1;
  if (!request.placed || begin <= request.first_new_key()) {
    return std::max(begin, request.kept.begin);
  }
  const std::span tokens = std::span(new_tokens).subspan(request.q_begin, request.q_len);
  return request.first_new_key() +
         (std::ranges::lower_bound(tokens, begin, {}, &NewToken::furthest) - tokens.begin());
}

bool reads_offsets(const Problem& problem, const Arguments& arguments) {
  for (std::int64_t b = 0; b < std::ssize(problem.requests); ++b) {
    for (std::int64_t kv_head = 0; kv_head < problem.kv_heads; ++kv_head) {
      if (count_offsets(problem, arguments.k_offsets, b, kv_head) > 0 ||
          count_offsets(problem, arguments.v_offsets, b, kv_head) > 0) {
        return true;
      }
    }
  }
  return false;
}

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
  if (problem.k_dtype != problem.dtype) {
    text += concat(", ", problem.k_dtype, " keys");
  }
  if (problem.v_dtype != problem.k_dtype) {
    text += concat(", ", problem.v_dtype, " values");
  }
  if (problem.products != Products::exact) {
    text += concat(", ", problem.products, " products");
  }
  if (problem.dropout > 0) {
    text += concat(", dropout of ", problem.dropout);
  }
  if (problem.ragged) {
    text += problem.page_size > 0 ? concat(", pages of ", problem.page_size) : ", packed";
  }
  if (problem.picks_rows) {
    text += problem.page_size > 0 ? ", scattered rows" : ", consecutive rows";
  }
  if (problem.selection.given) {
    text += concat(", ", problem.selection.count, " selected blocks of ", problem.selection.block);
  }
  if (problem.window > 0) {
    text += concat(", window of ", problem.window);
  }
  if (!problem.prefixes.empty()) {
    text += concat(", ", problem.prefix_members.size(), " requests in ", problem.prefixes.size(),
                   " shared prefixes");
  }
  if (const mask::BlockMaskData* blocks = problem.blocks()) {
    text += concat(", block mask of ", blocks->q_block, " x ", blocks->kv_block);
  } else if (problem.mask_mod.defined()) {
    text += ", mask mod";
  }
  return problem.score_mod.defined() ? text + ", score mod" : text;
}

}  // namespace flexattn::plan
