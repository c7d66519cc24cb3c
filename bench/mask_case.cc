#include "bench/mask_case.h"

#include <algorithm>
#include <atomic>
#include <limits>

#include "bench/inputs.h"
#include "bench/stopwatch.h"
#include "bench/visible.h"
#include "core/check.h"
#include "core/threads.h"

namespace flexattn::bench {
namespace {

BlockKind kind_by_brute_force(const BlockMask& mask, PairTester& tester, std::int64_t row,
                              std::int64_t column) {
  const std::int64_t q_end = std::min((row + 1) * mask.q_block(), mask.q_len());
  const std::int64_t kv_end = std::min((column + 1) * mask.kv_block(), mask.kv_len());
  bool some_visible = false;
  bool some_hidden = false;
  for (std::int64_t q = row * mask.q_block(); q < q_end; ++q) {
    for (std::int64_t kv = column * mask.kv_block(); kv < kv_end; ++kv) {
      (tester.visible({.q = q, .kv = kv}) ? some_visible : some_hidden) = true;
    }
    if (some_visible && some_hidden) {
      return BlockKind::partial;
    }
  }
  return some_visible ? BlockKind::full : BlockKind::empty;
}

}  // namespace

std::string to_string(const MaskProblem& problem) {
  return concat("BlockMask of ", problem.length, " x ", problem.length, "; ", problem.mask);
}

double wrong_block_share(const BlockMask& mask, const MaskMod& mod, const Execution& execution) {
  constexpr std::int64_t kRows = 32;
  constexpr std::int64_t kRandomPerRow = 2;
  const std::int64_t rows = std::min(kRows, mask.q_blocks());
  const std::int64_t columns = mask.kv_blocks();
  std::atomic<std::int64_t> checked = 0;
  std::atomic<std::int64_t> wrong = 0;
  parallel_for(execution.pool, thread_count(execution), rows, [&](std::int64_t i, int) {
    const std::int64_t row =
        i * mask.q_blocks() / rows + random_below(5, i, mask.q_blocks() / rows);
    PairTester tester(mod);
    const auto kind = [&](std::int64_t column) {
      return mask.block(0, 0, row, std::clamp<std::int64_t>(column, 0, columns - 1));
    };
    const auto check = [&](std::int64_t column) {
      ++checked;
      wrong += kind(column) != kind_by_brute_force(mask, tester, row, column) ? 1 : 0;
    };
    for (std::int64_t column = 0; column < columns; ++column) {
      // The diagonal too: a row that is wrongly empty has no change of kind.
      if (kind(column) != kind(column - 1) || kind(column) != kind(column + 1) ||
          column == row * mask.q_block() / mask.kv_block()) {
        check(column);
      }
    }
    for (std::int64_t j = 0; j < kRandomPerRow; ++j) {
      check(random_below(6, i * kRandomPerRow + j, columns));
    }
  });
  return static_cast<double>(wrong) / static_cast<double>(checked);
}

MaskCase::MaskCase(MaskProblem problem, const Execution& execution)
    : problem_(std::move(problem)), execution_(execution) {}

BlockMask MaskCase::build(const MaskMod& mod, std::int64_t length) const {
  return BlockMask::create(mod, {.q_len = length, .kv_len = length, .execution = execution_});
}

Fields MaskCase::description() const {
  return {{"kind", "mask"},
          {"q_len", problem_.length},
          {"kv_len", problem_.length},
          {"mask", problem_.mask},
          {"q_block", BlockMaskOptions().q_block},
          {"kv_block", BlockMaskOptions().kv_block}};
}

void MaskCase::set_up(std::int64_t /*copies*/) {
  tables_ = problem_.tables(problem_.length);
  mod_ = MaskMod::parse(problem_.mask, tables_);
}

void MaskCase::run(std::int64_t /*copy*/) { mask_ = build(mod_, problem_.length); }

Accuracy MaskCase::check() const {
  return {.error = wrong_block_share(mask_, mod_, execution_), .limit = 0};
}

Fields MaskCase::extra_figures() const {
  Fields figures{{"mask_bytes", static_cast<std::int64_t>(mask_.bytes())},
                 {"sparsity", mask_.sparsity()}};
  if (problem_.shorter_length == 0) {
    return figures;
  }
  constexpr int kTurns = 5;
  const MaskMod shorter = MaskMod::parse(problem_.mask, problem_.tables(problem_.shorter_length));
  double long_seconds = std::numeric_limits<double>::infinity();
  double short_seconds = long_seconds;
  for (int turn = 0; turn < kTurns; ++turn) {
    long_seconds = std::min(long_seconds, seconds_of([&] { build(mod_, problem_.length); }));
    short_seconds =
        std::min(short_seconds, seconds_of([&] { build(shorter, problem_.shorter_length); }));
  }
  figures.emplace_back("length_ratio", static_cast<double>(problem_.length) /
                                           static_cast<double>(problem_.shorter_length));
  figures.emplace_back("time_ratio", long_seconds / short_seconds);
  return figures;
}

NamedTensors MaskCase::tensors() const {
  NamedTensors tensors;
  for (const Captured& table : tables_) {
    tensors.emplace_back(table.name(), table.values());
  }
  return tensors;
}

}  // namespace flexattn::bench
