#include "plan/listing.h"

#include "mask/bound_row.h"

namespace flexattn::plan {
namespace {

constexpr mask::Run kEverything{0, 1, true};
constexpr mask::Run kUndecided{0, 1, false};

bool same_positions(const Request& a, const Request& b) {
  return a.q_len == b.q_len && a.kv_len == b.kv_len && a.q_position == b.q_position &&
         a.window_key() == b.window_key() && !a.placed && !b.placed;
}

}  // namespace

double Listing::keys_to_bound(const Problem& problem) {
  double keys = 0;
  for (const Request& request : problem.requests) {
    keys += static_cast<double>(ceil_div(request.q_len, kBlock) *
                                (request.kv_len - request.window_key()));
  }
  return keys;
}

void Listing::build(const Problem& problem) {
  problem_ = &problem;
  rows_.clear();
  first_row_.clear();
  const expr::Graph* graph = problem.mask_graph();
  const int uses = graph != nullptr ? graph->uses() : 0;
  depends_on_head_ = (uses & expr::kUsesH) != 0 ||
                     (problem.blocks() != nullptr && problem.blocks()->head_planes > 1);
  if (graph == nullptr || problem.blocks() != nullptr || problem.heads == 0) {
    return;
  }
  ranges_.resize(graph->nodes.size());
  for (std::int64_t b = 0; b < std::ssize(problem.requests); ++b) {
    if (b > 0 && (uses & expr::kUsesB) == 0 &&
        same_positions(problem.requests[b], problem.requests[b - 1])) {
      first_row_.push_back(first_row_.back());
    } else {
      first_row_.push_back(rows_.rows());
      bound_request(b);
    }
  }
}

void Listing::bound_request(std::int64_t b) {
  const Request& request = problem_->requests[b];
  const std::int64_t origin = round_down(request.window_key(), kBlock);
  // The keys of placed tokens are not at their own positions, so each block of them is bounded
  // alone.
  const std::int64_t in_place = request.placed
                                    ? std::max(round_down(request.first_new_key(), kBlock), origin)
                                    : request.kv_len;
  for (std::int64_t head = 0; head < (depends_on_head_ ? problem_->heads : 1); ++head) {
    for (std::int64_t token = 0; token < request.q_len; token += kBlock) {
      expr::Box box{
          .b = {b, b + 1},
          .h = Span{head, head + 1}.shifted(problem_->head_offset),
          .q = problem_->query_positions(request, {token, std::min(token + kBlock, request.q_len)}),
          .kv = {}};
      const auto bound = [&](Span keys, bool one_block) {
        box.kv = problem_->key_positions(request, keys);
        bounded_.clear();
        mask::bound_row(*problem_->mask_graph(), problem_->mask_tables(), box,
                        one_block ? box.kv.size() : kBlock, ranges_, bounded_,
                        !problem_->mask_snapshot.live());
        const auto first = static_cast<std::int32_t>((keys.begin - origin) / kBlock);
        for (const mask::Run& run : bounded_.row(0)) {
          rows_.append({first + run.begin, first + run.end, run.full});
        }
      };
      if (origin < in_place) {
        bound({origin, in_place}, false);
      }
      for (std::int64_t key = in_place; key < request.kv_len; key += kBlock) {
        bound({key, std::min(key + kBlock, request.kv_len)}, true);
      }
      rows_.end_row();
    }
  }
}

KeyRuns Listing::runs(std::int64_t b, std::int64_t head, std::int64_t token) const {
  KeyRuns row = mask_runs(b, head, token);
  row.first_key = problem_->window_begin(problem_->requests[b], token);
  row.token_end = problem_->window > 0 ? token + 1 : row.token_end;
  row.skip_to(row.first_key);
  return row;
}

KeyRuns Listing::kept_runs(std::int64_t b, std::int64_t head, std::int64_t token) const {
  KeyRuns row = problem_->blocks() != nullptr
                    ? mask_runs(b, head, token)
                    : KeyRuns{.runs = {&kUndecided, 1}, .block = kMaxPosition};
  row.first_key = problem_->requests[b].kept.begin;
  row.skip_to(row.first_key);
  return row;
}

Visits Listing::visits(std::int64_t b, Span heads, Span tokens, Span keys) const {
  Visits result{.keys = {keys.end, keys.begin}};
  const std::int64_t sharing = depends_on_head_ ? 1 : heads.size();
  for (std::int64_t head = heads.begin; head < heads.end; head += sharing) {
    for (std::int64_t token = tokens.begin; token < tokens.end;) {
      KeyRuns row = runs(b, head, token);
      const std::int64_t end = std::min(row.token_end, tokens.end);
      const auto add = [&](Span listed) {
        result.keys = hull(result.keys, listed);
        result.pairs += static_cast<double>(listed.size() * (end - token) * sharing);
      };
      if (const Span kept =
              problem_->requests[b].kept.intersect({keys.begin, std::min(keys.end, row.first_key)});
          !kept.empty()) {
        add(kept);
      }
      row.skip_to(keys.begin);
      for (const mask::Run& run : row.runs) {
        const Span listed = row.keys(run).intersect(keys);
        if (listed.empty()) {
          break;
        }
        add(listed);
      }
      token = end;
    }
  }
  return result.keys.empty() ? Visits() : result;
}

KeyRuns Listing::mask_runs(std::int64_t b, std::int64_t head, std::int64_t token) const {
  const Request& request = problem_->requests[b];
  if (const mask::BlockMaskData* blocks = problem_->blocks()) {
    const std::int64_t position = request.q_position + token;
    const std::int64_t block = position / blocks->q_block;
    return {.runs = blocks->row(b, head + problem_->head_offset, block),
            .block = blocks->kv_block,
            .origin = problem_->kv_offset,
            .token_end = token + blocks->q_block - position % blocks->q_block};
  }
  if (!problem_->mask_mod.defined()) {
    return {.runs = {&kEverything, 1}, .block = kMaxPosition, .token_end = request.q_len};
  }
  const std::int64_t plane = depends_on_head_ ? head * ceil_div(request.q_len, kBlock) : 0;
  return {.runs = rows_.row(first_row_[b] + plane + token / kBlock),
          .block = kBlock,
          .origin = -round_down(request.window_key(), kBlock),
          .token_end = round_down(token, kBlock) + kBlock};
}

}  // namespace flexattn::plan
