#include "plan/selection.h"

#include "core/check.h"

namespace flexattn::plan {
namespace {

// The queries' sizes, with the selection's heads and count.
Dims sizes_of(const Selection& selection, Dims q_sizes) {
  q_sizes[1] = selection.heads;
  q_sizes[q_sizes.size() - 1] = selection.count;
  return q_sizes;
}

void check_entries(const Tensor& selected) {
  check_on_host({"selected", selected});
  require(is_integer(selected.dtype()), "selected must hold integers, not ", selected.dtype());
}

}  // namespace

void describe_selection(const Tensor& q, const AttentionOptions& options, std::int64_t keys,
                        Problem& problem) {
  const Tensor& selected = options.selected;
  problem.selection = {};
  require(options.selected_block >= 1, "selected_block must be at least 1, but is ",
          options.selected_block);
  if (!selected.defined()) {
    require(options.selected_block == 1, "selected_block is set, but selected is not");
    return;
  }
  check_limit("selected_block", options.selected_block, kMaxLength);
  check_rank({"selected", selected}, q.rank(),
             q.rank() == 4 ? "[batch, heads, q_len, n]" : "[tokens, heads, n]");
  const std::int64_t heads = selected.size(1);
  require(heads == 1 || heads == problem.kv_heads || heads == problem.heads, "selected has ", heads,
          " heads, but must have q's ", problem.heads, ", k's ", problem.kv_heads, " or 1");
  check_limit("the number of selected blocks", selected.size(-1), kMaxLength);
  problem.selection = {.given = true,
                       .heads = heads,
                       .count = selected.size(-1),
                       .block = options.selected_block,
                       .keys = keys};
  problem.heads_adjoin = false;  // Each head reads keys of its own.
  bind_selection(problem, q.sizes(), selected);
}

Rows bind_selection(const Problem& problem, const Dims& q_sizes, const Tensor& selected) {
  if (!problem.selection.given) {
    require(!selected.defined(), "the run has a selection, but the plan was made without one");
    return {};
  }
  check_sizes({"selected", selected}, sizes_of(problem.selection, q_sizes));
  check_entries(selected);
  return Rows::of(selected, problem.ragged);
}

void SelectedRow::refuse(std::int64_t index, std::int64_t block) const {
  const std::string place = problem_.ragged
                                ? concat(problem_.requests[b_].q_begin + token_, ", ", head_)
                                : concat(b_, ", ", head_, ", ", token_);
  fail(ErrorCode::invalid_argument, "selected[", place, ", ", index, "] is ", block,
       ", but must be -1 or below ", blocks_, ": there are ", keys_, " keys in blocks of ",
       problem_.selection.block);
}

void check_selection(const Problem& problem, const Rows& selected) {
  for (std::int64_t b = 0; b < std::ssize(problem.requests); ++b) {
    for (std::int64_t head = 0; head < problem.selection.heads; ++head) {
      for (std::int64_t token = 0; token < problem.requests[b].q_len; ++token) {
        const SelectedRow row(problem, selected, b, head, token);
        for (std::int64_t index = 0; index < problem.selection.count; ++index) {
          row[index];
        }
      }
    }
  }
}

}  // namespace flexattn::plan
