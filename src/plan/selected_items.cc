// The work items of a call whose queries select their keys. They depend on the selection's sizes
// alone, so that each run may bring other values.

#include <algorithm>

#include "plan/schedule.h"

namespace flexattn::plan {
namespace {

// A regrouped item has at most this many rows, whose sums should stay in L2, and this many choices.
constexpr std::int64_t kRegroupedRows = 1024;
constexpr std::int64_t kRegroupedChoices = 1 << 16;

// Tokens that go one by one come in items of about this many pairs.
constexpr std::int64_t kItemPairs = 1 << 20;

// So many heads that share a token's keys fill a kernel by themselves.
constexpr std::int64_t kEnoughHeads = 12;

// With shorter blocks, moving a row in and out of a panel costs more than its products.
constexpr std::int64_t kLeastRegroupedBlock = 16;

// Each block rounds a row's sums once more, which f32's bound allows this often.
constexpr std::int64_t kMostPreciseMerges = 64;

// A block must get this many times the rows that it would have in one token.
constexpr std::int64_t kLeastGain = 4;

// Beside a pair in a dense panel: what one costs when it is regrouped, and what reading a key for a
// single token does.
constexpr double kRegroupedPair = 1.5;
constexpr double kLoneKey = 8;
// Finding and fetching one of a single token's blocks takes as long as so many multiply-adds there,
// and half as long if the block is one key.
constexpr double kLoneBlock = 10000;

// How many tokens of a KV head are regrouped together, or 0 if that would not pay.
std::int64_t regrouped_tokens(const Problem& problem, const Request& request,
                              std::int64_t sharing) {
  const Selection& selection = problem.selection;
  const bool precise = problem.dtype == DType::f32 && selection.count > kMostPreciseMerges;
  if (!has_many_queries(request) || sharing >= kEnoughHeads || precise || selection.count == 0 ||
      selection.block < kLeastRegroupedBlock) {
    return 0;
  }
  const std::int64_t rows = std::min(kRegroupedRows, kRegroupedChoices / selection.count);
  const std::int64_t tokens = std::min(rows / problem.group(), request.q_len);
  const std::int64_t blocks = ceil_div(request.kv_len, selection.block);
  return tokens * problem.group() * selection.count >= kLeastGain * sharing * blocks ? tokens : 0;
}

}  // namespace

void Schedule::add_selected(const WorkItem& whole) {
  const Problem& problem = *problem_;
  const Request& request = problem.requests[whole.request];
  const std::int64_t sharing = problem.selection.heads == problem.heads ? 1 : problem.group();
  WorkItem part = whole;
  part.keys = {0, problem.selection.most_keys(request)};
  const std::int64_t regrouped = regrouped_tokens(problem, request, sharing);
  const double block_products =
      static_cast<double>(std::max<std::int64_t>(problem.selection.block, 2)) *
      static_cast<double>(problem.qk_dim + problem.v_dim + 1);
  const double key_cost = kLoneKey + kLoneBlock / block_products;
  const double pair_cost =
      regrouped > 0 ? kRegroupedPair : 1 + key_cost / static_cast<double>(sharing);
  if (has_many_queries(request) &&
      pair_cost * static_cast<double>(part.keys.size()) >= static_cast<double>(request.kv_len)) {
    add_request(whole);
    return;
  }
  if (regrouped > 0) {
    part.walk = Walk::by_block;
    add_in_pieces(part, problem.group(), even_piece(request.q_len, regrouped));
    return;
  }
  part.walk = Walk::by_token;
  const std::int64_t heads = even_piece(sharing, kMostFoldedRows);
  const std::int64_t keys = part.keys.size();
  if (keys == 0 && !has_many_queries(request)) {
    add_in_pieces(part, heads, 1);  // Only an item of one token can be sliced.
    return;
  }
  if (has_many_queries(request)) {
    add_in_pieces(part, heads, std::max<std::int64_t>(kItemPairs / (heads * (keys + 1)), 1));
    return;
  }
  using enum KeyReaders::Kind;
  const KeySplit split(part.keys,
                       {.kind = heads <= tiling_.decode_rows ? decoded : few_queries,
                        .kv_heads = problem.heads / sharing * request.q_len,
                        .rows = heads,
                        .row_size = problem.qk_dim + problem.v_dim,
                        .vector_rows = tiling_.vector_rows},
                       false);
  const std::size_t first_item = items_.size();
  for (; part.origin < keys; part.origin = part.keys.end, ++part.part) {
    part.keys = split.part_from(part.origin);
    add_in_pieces(part, heads, 1);
  }
  merge_parts(whole, first_item, part.part);
}

}  // namespace flexattn::plan
