#include "cpu/attention/selected_walk.h"

#include <algorithm>
#include <numeric>
#include <optional>

namespace flexattn::cpu {
namespace {

std::int64_t count_blocks(const plan::Problem& problem, const plan::WorkItem& item) {
  return ceil_div(problem.requests[item.request].kv_len, problem.selection.block);
}

// Runs each piece once the next is known, so that the kernel can fetch its keys.
class Pieces {
 public:
  Pieces(const Context& context, RunItems kernel, const Scratch& scratch)
      : context_(context), kernel_(kernel), scratch_(scratch) {}

  void add(const plan::WorkItem& piece) {
    run_last({&piece, 1});
    last_ = piece;
  }

  void run_last(Items next = {}) const {
    if (last_) {
      run_task(context_, kernel_, {{&*last_, 1}, next}, scratch_);
    }
  }

 private:
  const Context& context_;
  RunItems kernel_;
  const Scratch& scratch_;
  std::optional<plan::WorkItem> last_;
};

// Sorts the item's rows by their blocks. Returns where each block's rows end.
std::span<std::int32_t> regroup(const Context& context, const plan::WorkItem& item,
                                const Scratch& scratch) {
  const auto for_choices = [&](const auto& visit) {
    std::int32_t row = 0;
    for (std::int64_t head = item.heads.begin; head < item.heads.end; ++head) {
      for (std::int64_t token = item.tokens.begin; token < item.tokens.end; ++token, ++row) {
        for (const std::int32_t block : context.selected.of(item.request, head, token)) {
          visit(row, block);
        }
      }
    }
  };
  const std::span places(scratch.block_ends, count_blocks(context.problem, item));
  std::ranges::fill(places, 0);
  for_choices([&](std::int32_t /*row*/, std::int32_t block) { ++places[block]; });
  std::exclusive_scan(places.begin(), places.end(), places.begin(), 0);
  for_choices(
      [&](std::int32_t row, std::int32_t block) { scratch.choosers[places[block]++] = row; });
  return places;
}

}  // namespace

void walk_by_token(const Context& context, const plan::WorkItem& item, RunItems kernel,
                   const Scratch& scratch) {
  Pieces pieces(context, kernel, scratch);
  plan::WorkItem piece = item;
  for (std::int64_t token = item.tokens.begin; token < item.tokens.end; ++token) {
    piece.tokens = {token, token + 1};
    pieces.add(piece);
  }
  pieces.run_last();
}

void walk_by_block(const Context& context, const plan::WorkItem& item, RunItems kernel,
                   const Scratch& scratch) {
  const plan::Problem& problem = context.problem;
  for (std::int64_t row = 0; row < item.rows(); ++row) {
    clear_slot(problem, scratch.row_slots + row * partial_floats(problem));
  }
  const std::int64_t most = round_down(plan::kMostListedRows, scratch.panel_rows);
  Pieces pieces(context, kernel, scratch);
  plan::WorkItem piece = item;
  Span rows;
  Span keys;
  for (const std::int32_t end : regroup(context, item, scratch)) {
    keys = {keys.end, keys.end + problem.selection.block};
    piece.keys = keys.intersect({0, problem.requests[item.request].kv_len});
    piece.origin = keys.begin;
    while (rows.end < end) {
      rows = {rows.end, std::min<std::int64_t>(rows.end + most, end)};
      piece.listed = {scratch.choosers + rows.begin, scratch.choosers + rows.end};
      pieces.add(piece);
    }
  }
  pieces.run_last();
  slot_writer(context.operands.isa)(context, item, scratch.row_slots);
}

void make_room_to_walk(const plan::Problem& problem, const plan::WorkItem& item,
                       ScratchSizes& sizes) {
  if (item.walk == plan::Walk::by_block) {
    sizes.regrouped_rows = std::max(sizes.regrouped_rows, item.rows());
    sizes.regrouped_blocks = std::max(sizes.regrouped_blocks, count_blocks(problem, item));
  }
}

}  // namespace flexattn::cpu
